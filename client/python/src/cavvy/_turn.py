"""Follows one turn to its end, on a thread of its own and across broken connections."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import dataclasses
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from pydantic import BaseModel

from cavvy import _events
from cavvy._connection import RECONNECT_LIMIT, RECONNECT_PAUSE, UNREACHABLE_LIMIT, Stream
from cavvy._events import Approval, Done, Event, Notice, Result, optional
from cavvy._host import Callbacks, log
from cavvy._launch import NoDaemon
from cavvy._threads import promise, run_before_exit, spawn
from cavvy.errors import Disconnected, HarnessError, OutputInvalid
from cavvy.v1 import cavvy_pb2, events_pb2, policies_pb2, sessions_pb2

# How many seconds an interrupted caller waits for its cancelled turn to end.
CANCEL_LIMIT = 10.0

# The turns to cancel if the interpreter exits. A forked child has none of its parent's.
_running: set[Turn] = set()
os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _cancel_running() -> None:
    turns = _running.copy()
    wait([turn.accepted for turn in turns], CANCEL_LIMIT)
    for turn in turns:
        turn.cancel_now()
    # The exit freezes threads wherever they are, so theirs should be out of gRPC by then.
    wait([turn.finished for turn in turns], CANCEL_LIMIT)


def _hang_up(number: int, frame: object) -> None:
    """Cancels the turns of a process whose terminal has closed, and then lets it die."""

    def end() -> None:
        turns = _running.copy()
        _cancel_running()
        for turn in turns:
            request = cavvy_pb2.DetachSessionRequest(session=turn.session)
            turn.host.connection.call_best_effort("DetachSession", request)

    # The shell and the kernel each send one.
    signal.signal(number, signal.SIG_IGN)
    # The code that was interrupted may hold a lock which the cancellation needs.
    wait([spawn(end)], CANCEL_LIMIT)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _cancel_on_hangup() -> None:
    """Only the main thread can set a handler. The program's own handler, and `nohup`, stay."""
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGHUP, _hang_up)


@dataclasses.dataclass(eq=False)
class Turn:
    """Reads one turn's events, and answers its requests however slowly the caller reads."""

    host: Callbacks
    send: Callable[[], Stream[events_pb2.Event]]
    output: type[BaseModel] | None = None
    # Whether the limit on model calls was given as `max_turns`, and is reported as that.
    counts_turns: bool = False
    # Whether the request has an idempotency key, so that its events may be an earlier caller's.
    may_repeat: bool = False
    on_result: Callable[[Result], None] | None = None

    def __post_init__(self) -> None:
        self.session, self.number = "", 0
        self.events: list[Event] = []
        self.accepted: Future[None] = promise()
        self.finished: Future[Result] = promise()
        self.started = False
        self._cancelled = False
        self._lock = threading.Lock()
        self._news: Future[None] = promise()
        self._said: list[events_pb2.Event] = []
        self._notices: list[Notice] = []
        self._asks: dict[str, Approval] = {}

    def start(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        if not self.started:
            self.started, self._sent = True, time.time_ns()
            self.host.begin(loop)
            _running.add(self)
            _cancel_on_hangup()
            spawn(self._run)

    def news(self, seen: int) -> Future[None] | None:
        """What to wait for until there are more than `seen` events, or will be no more."""
        with self._lock:
            return None if len(self.events) > seen or self.finished.done() else self._news

    def cancel(self) -> None:
        """Does not block. A turn that is not accepted yet is cancelled as soon as it is."""
        self._cancelled = True
        if self.number and not self.finished.done():
            run_before_exit(self.cancel_now)

    def cancel_now(self) -> None:
        if self.number and not self.finished.done():
            request = cavvy_pb2.CancelRequest(session=self.session, turn=self.number)
            self.host.connection.call_best_effort("Cancel", request)

    def abandon(self) -> bool:
        """Cancels a turn that nobody will read, unless it was left to run, and tells if it did."""
        if is_ours := self in _running:
            self.cancel()
        return is_ours

    def leave(self) -> None:
        """Lets the turn outlive its stream and this process."""
        _running.discard(self)

    def _run(self) -> None:
        try:
            stream = self.send()
            self.session, self.number = (
                stream.headers["cavvy-session"],
                int(stream.headers["cavvy-turn"]),
            )
            self.accepted.set_result(None)
            if self._cancelled:
                self.cancel_now()
            for event in self._follow(stream):
                self._see(event)
            outcome: Result | BaseException = self._conclude(event)
        except BaseException as error:
            outcome = error
        _running.discard(self)
        self.host.end()
        for approval in self._asks.values():
            _events.settle(approval, False, "expired")
        if isinstance(outcome, Result):
            self.finished.set_result(outcome)
        else:
            self.finished.set_exception(outcome)
            if not self.accepted.done():
                self.accepted.set_exception(outcome)
        self._publish(None)

    def _follow(self, stream: Stream[events_pb2.Event] | None) -> Iterator[events_pb2.Event]:
        """Gives each event once, so nothing is run twice. The last is `done`, with all files."""
        rest = cavvy_pb2.AttachRequest(session=self.session, turn=self.number, serve=True)
        outage, limit, may_start = None, RECONNECT_LIMIT, True
        while True:
            began = time.monotonic()
            try:
                if stream is None:
                    starts, may_start = may_start, False
                    attach = self.host.connection.stream
                    stream = attach("Attach", rest, events_pb2.Event, may_start=starts)
                    began = time.monotonic()
                for event in stream:
                    self._complete(event.done)
                    rest.from_seq, outage, may_start = event.seq + 1, None, True
                    yield event
                    if event.HasField("done"):
                        # The daemon may be closing the session, and ends the call after that.
                        with contextlib.suppress(HarnessError):
                            stream.read()
                        return
                raise Disconnected("the stream ended before the turn did")
            except HarnessError as error:
                stopping = error.reason == "SHUTTING_DOWN"
                unreachable = error.reason == "UNREACHABLE"
                if not (stopping or unreachable or isinstance(error, Disconnected | NoDaemon)):
                    raise
                now = time.monotonic()
                # If the stream stayed open for long, even with no event, this is a new outage.
                held = stream is not None and stream.headers and now - began > RECONNECT_LIMIT
                if outage is None or held:
                    outage, limit, may_start = now, RECONNECT_LIMIT, True
                if unreachable:
                    limit = UNREACHABLE_LIMIT
                if now - outage >= limit:
                    lost = f"lost turn {self.number} of session {self.session}: {error}"
                    raise Disconnected(lost) from None
                # A daemon that was told to stop stays stopped.
                may_start &= not stopping
                stream = None
                time.sleep(RECONNECT_PAUSE)

    def _complete(self, done: events_pb2.Done) -> None:
        while page := done.next_files_page:
            request = cavvy_pb2.ListFilesRequest(session=self.session, turn=self.number, page=page)
            call = self.host.connection.call
            answer = call("ListFiles", request, cavvy_pb2.ListFilesResponse, may_start=False)
            if answer.next_page == page:
                raise HarnessError("the daemon sent a page of files that leads to itself")
            done.files.extend(answer.files)
            done.next_files_page = answer.next_page

    def _see(self, event: events_pb2.Event) -> None:
        is_old = self.may_repeat and event.time.ToNanoseconds() < self._sent
        match event.WhichOneof("kind"):
            case "tool_request":
                self.host.run_tool(event.tool_request, is_old=is_old)
            case "continuation_request" if not (is_old and self._has_passed(event)):
                self.host.run_continuation(event.continuation_request)
            case "approval" if not (is_old and self._is_resolved(event.approval)):
                approval = _events.approval_of(event.approval, self.session, self.host.connection)
                self._asks[approval.id] = approval
                self.host.ask(approval)
                self._publish(approval)
            case "approval_resolved" if event.approval_resolved.id in self._asks:
                resolved = event.approval_resolved
                verdict = _events.word(
                    policies_pb2.Verdict, resolved.verdict, "VERDICT_", "refused"
                )
                allowed = "approved" in verdict
                reason = "" if allowed else resolved.reason or verdict
                _events.settle(self._asks.pop(resolved.id), allowed, reason)
            case "user" | "text" | "tool_call" | "tool_result":
                self._said.append(event)
        if notice := _events.notice_of(event):
            log.info("%s: %r", notice.code, notice.message)
            self._notices.append(notice)
        if progress := _events.progress_of(event, [name for _, name in self.host.tools]):
            self._publish(progress)

    def _has_passed(self, event: events_pb2.Event) -> bool:
        """Nothing follows a request for a continuation until it has its reply."""
        request = cavvy_pb2.GetSessionRequest(session=self.session)
        session = self.host.connection.call("GetSession", request, sessions_pb2.Session)
        return session.last_seq > event.seq

    def _is_resolved(self, ask: policies_pb2.Approval) -> bool:
        request = policies_pb2.ListApprovalsRequest(session=self.session)
        waiting = self.host.connection.stream(
            "ListApprovals", request, policies_pb2.PendingApproval
        )
        return ask.id not in [pending.approval.id for pending in waiting]

    def _conclude(self, event: events_pb2.Event) -> Result | OutputInvalid:
        done = event.done
        reason = _events.word(
            events_pb2.StopReason, done.stop_reason, "STOP_REASON_", "runtime_error"
        )
        counts = [field.name for field in dataclasses.fields(_events.Usage)]
        result: Result[Any] = Result(
            text=done.text,
            output=None,
            files=[_events.change_of(change) for change in done.files],
            events=list(self.events),
            usage=_events.Usage(**{name: getattr(done.usage, name) for name in counts}),
            cost=optional(done, "cost"),
            stop_reason="max_turns" if self.counts_turns and reason == "max_iterations" else reason,
            session_id=self.session,
            turn=self.number,
            messages=_events.messages_of(self._said),
            notices=self._notices,
            session_cost=optional(done, "session_cost"),
            cost_estimated=done.cost_estimated,
            session_cost_estimated=done.session_cost_estimated,
            iterations=done.iterations,
            tasks=[_events.Task(task.title, task.done, task.note) for task in done.tasks],
            report=json.loads(done.report_json or "null"),
            unrestorable=list(done.unrestorable),
            overlapped=done.overlapped,
            skipped=list(done.skipped),
            outside=list(done.outside),
            folders=[
                _events.FolderCount(it.path, it.created, it.modified, it.deleted)
                for it in done.folders
            ],
        )
        invalid = None
        if self.output and reason == "done":
            raw = done.output_json or done.report_json or done.text
            try:
                result = dataclasses.replace(result, output=self.output.model_validate_json(raw))
            except Exception as error:
                message = f"the answer is no valid {self.output.__name__}: {error}"
                invalid = OutputInvalid(message, raw, result)
                invalid.__cause__ = error
        if self.on_result:
            self.on_result(result)
        self._publish(Done(result))
        return invalid or result

    def _publish(self, event: Event | None) -> None:
        with self._lock:
            if event is not None:
                self.events.append(event)
            news, self._news = self._news, promise()
        news.set_result(None)


def accepted(stream: Stream[events_pb2.Event]) -> Stream[events_pb2.Event]:
    """Raises the refusal of a call that should have begun a turn."""
    if not {"cavvy-session", "cavvy-turn"} <= stream.headers.keys():
        stream.read()
        raise HarnessError("the daemon did not name the turn that it accepted")
    return stream
