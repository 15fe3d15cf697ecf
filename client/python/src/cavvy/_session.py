"""A conversation of several turns."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic

from google.protobuf.message import Message
from typing_extensions import Self

from cavvy import _control, _uploads
from cavvy._connection import Connection, Stream, StrPath
from cavvy._events import FileChange, Output_co, Result, Usage, messages_of, optional
from cavvy._harness import State, state_of
from cavvy._host import Callbacks
from cavvy._images import Images, checked_images, load
from cavvy._launch import NoDaemon
from cavvy._options import CheckedOptions
from cavvy._streams import AsyncEventStream, EventStream, afinish, block, finish
from cavvy._threads import awaitable, run_before_exit
from cavvy._turn import Turn, accepted
from cavvy._user_config import make_room
from cavvy.errors import SessionClosed
from cavvy.v1 import cavvy_pb2, events_pb2, sessions_pb2
from cavvy.v1.sessions_pb2 import Caller, Handle


def turn_of(
    plan: CheckedOptions, connection: Connection, method: str, request: Callable[[Caller], Message]
) -> Turn:
    """A turn that has not started yet. `request` is called on the turn's thread."""

    def send(caller: Caller) -> Stream[events_pb2.Event]:
        message = request(caller)
        if isinstance(message, cavvy_pb2.RunRequest | cavvy_pb2.ResumeRequest):
            make_room(message.caller.user_config, sum(len(it.data) for it in message.images))
        stream = accepted(connection.stream(method, message, events_pb2.Event))
        if method == "Run":
            _uploads.remember(stream.headers["cavvy-session"], plan.settings)
        return stream

    options = plan.options
    host = Callbacks(
        connection, plan.tools, options.get("continuation"), options.get("on_approval")
    )
    counts_turns = options.get("max_turns") is not None
    return Turn(host, lambda: connection.with_keys(plan.keys, send), plan.output, counts_turns)


def stream_of(plan: CheckedOptions, turn: Turn) -> EventStream:
    """Returns once the turn is accepted, so that a refusal is raised by the call itself."""
    block(turn, turn.accepted)
    return EventStream(turn, refuses_asks=_refuses_asks(plan))


def astream_of(plan: CheckedOptions, turn: Turn) -> AsyncEventStream:
    return AsyncEventStream(turn, refuses_asks=_refuses_asks(plan))


def checked(prompt: str) -> str:
    if not isinstance(prompt, str):
        raise TypeError(f"the prompt must be text, not {type(prompt).__name__}")
    return prompt


def _refuses_asks(plan: CheckedOptions) -> bool:
    return plan.options.get("on_approval") is None and plan.options.get("on_ask") != "wait"


def _release(connection: Connection, session: str, owner: int) -> None:
    if os.getpid() == owner:
        request = cavvy_pb2.DetachSessionRequest(session=session)
        run_before_exit(lambda: connection.call_best_effort("DetachSession", request))


class _SessionBase(Generic[Output_co]):
    """All that a session does, as blocking calls."""

    def __init__(self, plan: CheckedOptions, handle: Handle | None = None) -> None:
        self._plan, self._handle, self._where = plan, handle, plan.where
        self._connection = Connection(plan.where)
        self._lock = threading.Lock()
        self._id = ""
        self._closed = False
        self._cost: float | None = 0.0
        self._cost_estimated = False
        self._results: list[Result[Output_co]] = []
        self._turns: weakref.WeakSet[Turn] = weakref.WeakSet()

    @property
    def session_id(self) -> str:
        """The session's id, once it has started."""
        return self._id

    @property
    def cost(self) -> float | None:
        """US dollars for all finished turns, also from before a resume. None if one is unknown."""
        return self._cost

    @property
    def cost_estimated(self) -> bool:
        """Whether `cost` includes an estimate, for a call whose usage was not reported."""
        return self._cost_estimated

    @property
    def results(self) -> list[Result[Output_co]]:
        """The results of this object's `run` and `stream`."""
        return list(self._results)

    @property
    def usage(self) -> Usage:
        """The sum over `results`."""
        counts = [dataclasses.astuple(result.usage) for result in self.results]
        return Usage(*map(sum, zip(*counts, strict=True)))

    @property
    def closed(self) -> bool:
        return self._closed

    def state(self) -> State:
        """What `agent_resume` needs. The session stays open."""
        request = cavvy_pb2.GetSessionRequest(session=self._started())
        return state_of(self._connection.call("GetSession", request, sessions_pb2.Session).handle)

    def _started(self) -> str:
        def create(caller: Caller) -> sessions_pb2.Session:
            request = cavvy_pb2.CreateSessionRequest(
                handle=self._handle,
                options=self._plan.of_session(self._handle.session if self._handle else ""),
                caller=caller,
                idempotency_key=self._plan.options.get("idempotency_key"),
            )
            return self._connection.call("CreateSession", request, sessions_pb2.Session)

        with self._lock:
            if not self._id:
                self._refuse_if_closed()
                session = self._connection.with_keys(self._plan.keys, create)
                self._id, self._cost = session.id, optional(session, "cost")
                self._cost_estimated = session.cost_estimated
                _uploads.remember(self._id, self._plan.settings)
                # A session that is never closed would keep its runtime, and its key, for hours.
                self._finalizer = weakref.finalize(
                    self, _release, self._connection, self._id, os.getpid()
                )
            return self._id

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise SessionClosed("this session is closed; go on with agent_resume(session.state())")

    def _turn(self, prompt: str, images: Images, *, streamed: bool) -> Turn:
        self._refuse_if_closed()
        prompt, options = checked(prompt), self._plan.of_turn(streamed=streamed)
        images = checked_images(images)

        def request(caller: Caller) -> Message:
            self._refuse_if_closed()
            return cavvy_pb2.ResumeRequest(
                session=self._started(),
                prompt=prompt,
                images=load(images),
                options=options,
                caller=caller,
                keep=True,
            )

        turn = turn_of(self._plan, self._connection, "Resume", request)
        turn.on_result = self._record
        self._turns.add(turn)
        return turn

    def _compaction(self) -> Turn:
        self._refuse_if_closed()
        options = self._plan.of_turn(streamed=False)

        def request(caller: Caller) -> Message:
            return cavvy_pb2.CompactRequest(session=self._started(), options=options, caller=caller)

        turn = turn_of(self._plan, self._connection, "Compact", request)
        turn.output, turn.on_result = None, self._record
        self._turns.add(turn)
        return turn

    def _record(self, result: Result[Any]) -> None:
        self._results.append(result)
        self._cost, self._cost_estimated = result.session_cost, result.session_cost_estimated

    def _end(self) -> bool:
        """Marks the session as closed, and returns whether the daemon must still be told."""
        with self._lock:
            self._closed = True
            return bool(self._id and self._finalizer.detach())

    def _close(self) -> None:
        if self._end():
            request = cavvy_pb2.CloseSessionRequest(session=self._id)
            # A daemon that has gone took the runtime with it.
            with contextlib.suppress(NoDaemon):
                self._connection.call(
                    "CloseSession", request, sessions_pb2.Session, may_start=False
                )

    def _stop(self) -> State:
        self._started()
        self._close()
        return self.state()

    def _detach(self) -> State:
        request = cavvy_pb2.DetachSessionRequest(session=self._started())
        running = [turn for turn in self._turns if turn.started and not turn.finished.done()]
        for turn in running:
            turn.leave()
        if not self._end():
            return self.state()
        return state_of(self._connection.call("DetachSession", request, Handle))

    def _history(self) -> list[dict[str, Any]]:
        request = cavvy_pb2.AttachRequest(session=self._started(), follow=cavvy_pb2.FOLLOW_NONE)
        messages: list[dict[str, Any]] = []
        events = self._connection.stream("Attach", request, events_pb2.Event)
        after = {0: messages}
        for number, group in itertools.groupby(events, lambda event: event.turn):
            turn = list(group)
            # An undo, an apply, a discard or a compaction is a turn too, but has no messages.
            if any(event.started.action == events_pb2.ACTION_RUN for event in turn):
                messages = messages + messages_of(turn)
            elif turn[-1].done.stop_reason == events_pb2.STOP_REASON_DONE:
                rewinds = (
                    it.started for it in turn if it.started.action == events_pb2.ACTION_REWIND
                )
                messages = next((after[started.to] for started in rewinds), messages)
            after[number] = messages
        return messages

    def _say(self, text: str) -> None:
        _control.say(self._started(), text, **self._where)

    def _cancel(self) -> None:
        _control.cancel(self._started(), **self._where)

    def _diff(
        self, *, turn: int | None = None, all: bool = False, paths: Sequence[StrPath] | None = None
    ) -> list[FileChange]:
        return _control.diff(self._started(), turn=turn, all=all, paths=paths, **self._where)

    def _undo(
        self,
        *,
        turn: int | None = None,
        apply: int | None = None,
        to: int | None = None,
        force: bool = False,
    ) -> Result[None]:
        return _control.undo(
            self._started(), turn=turn, apply=apply, to=to, force=force, **self._where
        )

    def _rewind(self, *, to: int, force: bool = False) -> Result[None]:
        return _control.rewind(self._started(), to=to, force=force, **self._where)

    def _rebase(self) -> Result[None]:
        return _control.rebase(self._started(), **self._where)

    def _discard(self) -> Result[None]:
        return _control.discard(self._started(), **self._where)

    def _apply(
        self, force: bool, all: bool, paths: Sequence[StrPath] | None
    ) -> Turn | Result[None]:
        handler, on_ask = self._plan.options.get("on_approval"), self._plan.options.get("on_ask")
        session, folder = self._started(), self._plan.uploaded_folder
        return _control.begin_apply(
            session, folder, force, all, paths, handler, on_ask, self._where
        )


class Session(_SessionBase[Output_co]):
    """An open session, whose runtime stays warm between turns.

    `close`, or leaving a `with` block, cancels its turn and stops its runtime, and it stays
    resumable. `stop` does that and returns the `State`. `detach` returns it at once, and lets a
    running turn go on. `history` is all its messages. `say`, `cancel`, `diff`, `undo`, `rewind`,
    `apply`, `rebase` and `discard` are the functions of those names.
    """

    def start(self) -> Self:
        self._refuse_if_closed()
        self._started()
        return self

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, prompt: str, *, images: Images = ()) -> Result[Output_co]:
        """Runs a turn. If another is running, this one waits its place."""
        return finish(self._turn(prompt, images, streamed=False))

    def stream(self, prompt: str, *, images: Images = ()) -> EventStream[Output_co]:
        return stream_of(self._plan, self._turn(prompt, images, streamed=True))

    def compact(self) -> Result[None]:
        """Replaces the conversation with the model's summary of it. This is a turn."""
        return finish(self._compaction())

    def apply(
        self, *, force: bool = False, all: bool = False, paths: Sequence[StrPath] | None = None
    ) -> Result[None]:
        begun = self._apply(force, all, paths)
        return finish(begun) if isinstance(begun, Turn) else begun

    close = _SessionBase._close
    stop = _SessionBase._stop
    detach = _SessionBase._detach
    history = _SessionBase._history
    say = _SessionBase._say
    cancel = _SessionBase._cancel
    diff = _SessionBase._diff
    undo = _SessionBase._undo
    rewind = _SessionBase._rewind
    rebase = _SessionBase._rebase
    discard = _SessionBase._discard


class AsyncSession(_SessionBase[Output_co]):
    """As `Session`. It starts when it is entered, awaited or first used."""

    async def start(self) -> Self:
        self._refuse_if_closed()
        await awaitable(self._started)()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def arun(self, prompt: str, *, images: Images = ()) -> Result[Output_co]:
        """Runs a turn. If another is running, this one waits its place."""
        return await afinish(self._turn(prompt, images, streamed=False))

    def astream(self, prompt: str, *, images: Images = ()) -> AsyncEventStream[Output_co]:
        return astream_of(self._plan, self._turn(prompt, images, streamed=True))

    async def compact(self) -> Result[None]:
        """Replaces the conversation with the model's summary of it. This is a turn."""
        return await afinish(self._compaction())

    async def apply(
        self, *, force: bool = False, all: bool = False, paths: Sequence[StrPath] | None = None
    ) -> Result[None]:
        begun = await awaitable(self._apply)(force, all, paths)
        return await afinish(begun) if isinstance(begun, Turn) else begun

    run = arun
    stream = astream
    close = aclose = awaitable(_SessionBase._close)
    stop = astop = awaitable(_SessionBase._stop)
    detach = adetach = awaitable(_SessionBase._detach)
    history = awaitable(_SessionBase._history)
    say = awaitable(_SessionBase._say)
    cancel = awaitable(_SessionBase._cancel)
    diff = awaitable(_SessionBase._diff)
    undo = awaitable(_SessionBase._undo)
    rewind = awaitable(_SessionBase._rewind)
    rebase = awaitable(_SessionBase._rebase)
    discard = awaitable(_SessionBase._discard)
