"""What model calls have cost, and the daily budgets."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from typing import Literal

from typing_extensions import Unpack

from cavvy._connection import Connection, Where
from cavvy._threads import awaitable
from cavvy.errors import InvalidRequest
from cavvy.v1 import usage_pb2

GROUPS = {
    "day": usage_pb2.USAGE_GROUP_DAY,
    "user": usage_pb2.USAGE_GROUP_USER,
    "model": usage_pb2.USAGE_GROUP_MODEL,
    "session": usage_pb2.USAGE_GROUP_SESSION,
}


@dataclass(frozen=True)
class UsageRow:
    """The sum for one day, user, model or session."""

    key: str
    cost: float
    """In US dollars, without the `unpriced_calls`."""
    input_tokens: int
    output_tokens: int
    turns: int
    unpriced_calls: int


@dataclass(frozen=True)
class Budget:
    """A limit in US dollars on what is spent in a UTC day."""

    holder: str
    """`host`, or `token:NAME`."""
    limit: float
    spent: float


@dataclass(frozen=True)
class UsageReport:
    """Days come in their order, and other rows with the costliest first."""

    rows: list[UsageRow]
    is_cut: bool
    """Whether further rows were left out, because there were too many."""
    budgets: list[Budget]
    """Those that bind the caller."""


def usage(
    by: Literal["day", "user", "model", "session"] = "day",
    *,
    since: datetime | date | timedelta | None = None,
    **where: Unpack[Where],
) -> UsageReport:
    """Adds up the caller's model calls, or everyone's if it sees all sessions.

    As `since`, a `date` begins at midnight UTC, and a naive `datetime` is local time.
    """
    if by not in GROUPS:
        raise InvalidRequest(f"by= must be day, user, model or session, and is {by!r}")
    request = usage_pb2.GetUsageRequest(by=GROUPS[by])
    if since is not None:
        request.since.FromDatetime(_moment(since))
    report = Connection(where).call("GetUsage", request, usage_pb2.GetUsageResponse)
    rows = [
        UsageRow(it.key, it.cost, it.input_tokens, it.output_tokens, it.turns, it.unpriced_calls)
        for it in report.rows
    ]
    budgets = [Budget(it.holder, it.limit, it.spent) for it in report.budgets]
    return UsageReport(rows, report.is_cut, budgets)


ausage = awaitable(usage)


def _moment(since: object) -> datetime:
    if isinstance(since, timedelta):
        return datetime.now(timezone.utc) - since
    if isinstance(since, datetime):
        return since.astimezone(timezone.utc)
    if isinstance(since, date):
        return datetime.combine(since, time(), timezone.utc)
    raise InvalidRequest(f"since= must be a datetime, a date or a timedelta, and is {since!r}")
