"""The audit trail. Only the daemon's owner and admin tokens can read it."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from typing_extensions import Unpack

from cavvy._connection import Connection, Where
from cavvy._threads import awaitable
from cavvy.v1 import audit_pb2


@dataclass(frozen=True)
class AuditRecord:
    """One thing that a caller did, or was refused."""

    time: datetime
    actor: str
    action: str
    session: str | None
    details: dict[str, str]


def audit(
    *,
    since: datetime | timedelta | None = None,
    actor: str = "",
    session: str = "",
    **where: Unpack[Where],
) -> list[AuditRecord]:
    """Who did what, the oldest first. A `timedelta` counts back from now."""
    request = audit_pb2.ListAuditRequest(actor=actor, session=session)
    if isinstance(since, timedelta):
        since = datetime.now(timezone.utc) - since
    if since is not None:
        request.since.FromDatetime(since.astimezone(timezone.utc))
    return [
        AuditRecord(
            time=record.time.ToDatetime(timezone.utc),
            actor=record.actor,
            action=record.action,
            session=record.session or None,
            details=dict(record.details),
        )
        for record in Connection(where).stream("ListAudit", request, audit_pb2.AuditRecord)
    ]


aaudit = awaitable(audit)
