"""The starts, approvals and ends of all the sessions that the caller sees."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from typing_extensions import Unpack

from cavvy._connection import RECONNECT_PAUSE, Connection, Stream, Where, is_outage
from cavvy._events import Approval, Notice, StopReason, approval_of, optional, word
from cavvy._following import Async, Blocking, Follower
from cavvy.errors import Disconnected, HarnessError
from cavvy.v1 import activity_pb2, events_pb2, policies_pb2

# The pause between tries to reconnect doubles up to this many seconds.
MAX_PAUSE = 0.5


@dataclass(frozen=True)
class Activity:
    """A start, an approval or an end in some session."""

    type: str
    """`started`, `approval`, `approval_resolved` or `done`. A later release may add more."""
    session_id: str
    turn: int
    seq: int
    time: datetime
    creator: str | None
    title: str
    meta: Mapping[str, str]
    approval: Approval | None = None
    """For `approval`. It can be answered with `allow` or `deny`."""
    approval_id: str | None = None
    """For `approval` and `approval_resolved`."""
    verdict: str | None = None
    """For `approval_resolved`, as is `by`."""
    by: str | None = None
    stop_reason: StopReason | None = None
    """For `done`, as are the rest."""
    text: str | None = None
    exit_code: int | None = None
    cost: float | None = None


class _Follower(Follower[Activity | Notice]):
    def __init__(self, *, meta: Mapping[str, str] | None = None, **where: Unpack[Where]) -> None:
        self._connection = Connection(where)
        self._request = activity_pb2.FollowActivityRequest(meta=meta)
        self._stream: Stream[activity_pb2.Activity] | None = None
        self._interrupted = False
        self._closed = threading.Event()

    def close(self) -> None:
        """Ends the iteration, from any thread."""
        self._closed.set()
        if self._stream:
            self._stream.close()

    def _open(self) -> Stream[activity_pb2.Activity]:
        if self._stream is None:
            stream = self._connection.stream(
                "FollowActivity",
                self._request,
                activity_pb2.Activity,
                may_start=not self._interrupted,
            )
            if "cavvy-following" not in stream.headers:
                # This raises the refusal.
                stream.read()
                raise Disconnected("the daemon ended the stream")
            self._stream = stream
            weakref.finalize(self, stream.close).atexit = False
            if self._closed.is_set():
                self.close()
        return self._stream

    def _read(self) -> Activity | Notice | None:
        if self._closed.is_set():
            return None
        if self._interrupted:
            return self._reconnect()
        stream = self._open()
        try:
            if message := stream.read():
                return _activity_of(message, self._connection)
            cause = "the daemon ended the stream"
        except HarnessError as error:
            if self._closed.is_set():
                return None
            if not is_outage(error):
                raise
            cause = str(error)
        self._stream, self._interrupted = None, True
        return Notice("interrupted", f"waiting to reconnect: {cause}")

    def _reconnect(self) -> Notice | None:
        pause = RECONNECT_PAUSE
        while not self._closed.wait(pause):
            try:
                self._open()
            except HarnessError as error:
                if not is_outage(error):
                    raise
                pause = min(2 * pause, MAX_PAUSE)
            else:
                self._interrupted = False
                return Notice("resumed", "reconnected; events of the time in between are missing")
        return None


class events(_Follower, Blocking[Activity | Notice]):
    """Iterates over the starts, approvals and ends of the caller's sessions, until it is closed.

    It has begun once `with` is entered, or else when it is first read. `meta` keeps it to the
    sessions that have these tags. If the daemon goes away it gives the notice `interrupted`, waits,
    and gives `resumed`; what happened in between is missing.
    """


class aevents(_Follower, Async[Activity | Notice]):
    """As `events`. Cancelling a read loses no event."""


def _activity_of(message: activity_pb2.Activity, connection: Connection) -> Activity:
    event = message.event
    head = Activity(
        type=event.WhichOneof("kind") or "unknown",
        session_id=event.session,
        turn=event.turn,
        seq=event.seq,
        time=event.time.ToDatetime(timezone.utc),
        creator=message.creator or None,
        title=message.title,
        meta=dict(message.meta),
    )
    match head.type:
        case "approval":
            approval = approval_of(event.approval, event.session, connection)
            return replace(head, approval=approval, approval_id=approval.id)
        case "approval_resolved":
            end = event.approval_resolved
            verdict = word(policies_pb2.Verdict, end.verdict, "VERDICT_", "unknown")
            return replace(head, approval_id=end.id, verdict=verdict, by=end.by)
        case "done":
            done = event.done
            reason = word(events_pb2.StopReason, done.stop_reason, "STOP_REASON_", "runtime_error")
            code, cost = optional(done, "exit_code"), optional(done, "cost")
            return replace(head, stop_reason=reason, text=done.text, exit_code=code, cost=cost)
    return head
