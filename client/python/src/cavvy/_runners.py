"""The daemons that have joined a hub."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone

from typing_extensions import Unpack

from cavvy._connection import Connection, Where
from cavvy._events import word
from cavvy._threads import awaitable
from cavvy.v1 import fleet_pb2


@dataclass(frozen=True)
class Runner:
    """All but `name`, `state` and `seen` is what the runner says of itself."""

    name: str
    state: str
    """`online`, `draining` or `lost`."""
    labels: dict[str, str]
    running: int
    capacity: int
    harnesses: dict[str, str]
    """Each with its runtime's version."""
    isolation: list[str]
    version: str
    seen: datetime | None


def runners(**where: Unpack[Where]) -> list[Runner]:
    """A hub's runners, sorted by name."""
    request = fleet_pb2.ListRunnersRequest()
    return [
        Runner(
            name=runner.name,
            state=word(fleet_pb2.RunnerState, runner.state, "RUNNER_STATE_", "unknown"),
            labels=dict(runner.report.labels),
            running=runner.report.running,
            capacity=runner.report.capacity,
            harnesses=dict(runner.report.harnesses),
            isolation=list(runner.report.isolation),
            version=runner.report.version,
            seen=runner.seen.ToDatetime(timezone.utc) if runner.HasField("seen") else None,
        )
        for runner in Connection(where).stream("Fleet/ListRunners", request, fleet_pb2.Runner)
    ]


arunners = awaitable(runners)
