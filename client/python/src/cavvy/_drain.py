"""Lets a daemon's or a fleet's turns end, and starts no new one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from typing_extensions import Unpack

from cavvy._connection import Connection, Where
from cavvy._threads import awaitable
from cavvy.v1 import cavvy_pb2


@dataclass(frozen=True)
class DrainProgress:
    """What a drain waits for."""

    running: int
    """The turns that have not ended, queued ones included."""
    waiting_approvals: int
    sessions: list[str]
    """The ids of up to 10 of their sessions."""
    waits_for_hub: bool


def drain(
    *,
    undo: bool = False,
    on_progress: Callable[[DrainProgress], object] | None = None,
    **where: Unpack[Where],
) -> None:
    """Has new turns refused, and returns when the accepted ones have ended.

    The drain stays on, even if the wait is interrupted, until it is called with `undo=True`.
    """
    request = cavvy_pb2.DrainRequest(undo=undo)
    updates = Connection(where).stream("Drain", request, cavvy_pb2.DrainProgress, may_start=False)
    with closing(updates):
        for update in updates:
            if on_progress is not None:
                on_progress(
                    DrainProgress(
                        running=update.running,
                        waiting_approvals=update.waiting_approvals,
                        sessions=list(update.sessions),
                        waits_for_hub=update.waits_for_hub,
                    )
                )


adrain = awaitable(drain)
