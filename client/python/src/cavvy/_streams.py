"""The two ways to wait for a turn: blocking, and in an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, Generic, Protocol, TypeVar

from typing_extensions import Self

from cavvy._events import Approval, Done, Output_co, Progress, Result, refuse_unanswered
from cavvy._threads import awaitable
from cavvy._turn import CANCEL_LIMIT, Turn
from cavvy.v1.supervision_pb2 import SayRequest, SayResponse

R = TypeVar("R")

# A signal that comes just before a wait does not end it, so no wait is longer than this in seconds.
SIGNAL_POLL = 0.25


class Work(Protocol):
    """A turn, or several, that a thread follows to the end."""

    finished: Future[Any]

    def start(self, loop: asyncio.AbstractEventLoop | None = None) -> None: ...
    def cancel(self) -> None: ...


def block(turn: Work, future: Future[R]) -> R:
    """Waits for something of a turn. An interruption, such as Ctrl-C, cancels the turn."""
    try:
        turn.start()
        while not future.done():
            wait([future], SIGNAL_POLL)
    except BaseException:
        turn.cancel()
        wait([turn.finished], CANCEL_LIMIT)
        raise
    return future.result()


async def suspend(turn: Work, future: Future[R]) -> R:
    """As `block`. Cancelling the task cancels the turn."""
    waited = asyncio.wrap_future(future)
    try:
        turn.start(asyncio.get_running_loop())
        while not waited.done():
            await asyncio.wait([waited], timeout=SIGNAL_POLL)
        return waited.result()
    except asyncio.CancelledError:
        waited.cancel()
        turn.cancel()
        await _ended(turn)
        raise


def finish(turn: Turn) -> Result:
    return block(turn, turn.finished)


async def afinish(turn: Turn) -> Result:
    return await suspend(turn, turn.finished)


async def _ended(turn: Work) -> None:
    with contextlib.suppress(Exception):
        await asyncio.wait_for(asyncio.wrap_future(turn.finished), CANCEL_LIMIT)


class _StreamBase(Generic[Output_co]):
    def __init__(self, turn: Turn, *, refuses_asks: bool) -> None:
        self._turn, self._refuses_asks = turn, refuses_asks
        self._seen = 0
        self._closed = False
        self._last: Any = None
        weakref.finalize(self, turn.abandon).atexit = False

    @property
    def result(self) -> Result[Output_co] | None:
        """The turn's result, once `Done` has been read."""
        return self._last.result if isinstance(self._last, Done) else None

    @property
    def session_id(self) -> str:
        """The session's id, once the turn has begun."""
        return self._turn.session

    def cancel(self) -> None:
        """Stops the turn, from any thread. The stream still ends with its `Done`."""
        self._turn.cancel()

    def _advance(self) -> Future[None] | None:
        if self._refuses_asks and isinstance(self._last, Approval):
            refuse_unanswered(self._last, "the next event was asked for first")
        return None if self._closed else self._turn.news(self._seen)

    def _take(self, end: Callable[[], Exception]) -> Progress | Done[Output_co]:
        if not self._closed and self._seen < len(self._turn.events):
            event = self._last = self._turn.events[self._seen]
            self._seen += 1
            return event
        if not self._closed:
            self._closed = True
            self._turn.finished.result()
        raise end()

    def _close(self) -> bool:
        """Tells whether there is a turn to wait for."""
        self._closed = True
        return self._turn.abandon()

    def _say(self, text: str) -> None:
        request = SayRequest(session=self._turn.session, text=text)
        self._turn.host.connection.call("Say", request, SayResponse)


class EventStream(_StreamBase[Output_co]):
    """A turn's events, which end with one `Done`. Closing or dropping it cancels the turn."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Progress | Done[Output_co]:
        while news := self._advance():
            block(self._turn, news)
        return self._take(StopIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def say(self, text: str) -> None:
        """Puts a message into the running turn."""
        self._say(text)

    def close(self) -> None:
        if self._close():
            wait([self._turn.finished], CANCEL_LIMIT)


class AsyncEventStream(_StreamBase[Output_co]):
    """As `EventStream`. The turn begins when the stream is first read, entered or awaited."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Progress | Done[Output_co]:
        while news := self._advance():
            await suspend(self._turn, news)
        return self._take(StopAsyncIteration)

    async def __aenter__(self) -> Self:
        await suspend(self._turn, self._turn.accepted)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def say(self, text: str) -> None:
        """Puts a message into the running turn."""
        await self
        await awaitable(self._say)(text)

    async def aclose(self) -> None:
        if self._close():
            await _ended(self._turn)
