"""Lets the blocking and the asynchronous API share one blocking implementation.

All work is done on threads, and ends in a future that either API can wait for. So nothing here
depends on the caller's event loop, or on there being none.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def promise() -> Future[Any]:
    """A future that a waiter's cancellation does not affect."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def spawn(work: Callable[[], R], *, daemon: bool = True) -> Future[R]:
    """Runs `work` on a new thread. A pool would let slow tools hold up a cancellation."""
    future: Future[R] = promise()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="cavvy", daemon=daemon).start()
    return future


def run_before_exit(work: Callable[[], object]) -> None:
    """Starts work that the interpreter waits for, or does it here if that is exiting already."""
    if threading.main_thread().is_alive():
        with contextlib.suppress(RuntimeError):
            spawn(work, daemon=False)
            return
    work()


def awaitable(function: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    """The asynchronous form of a blocking function. Cancelling it only ends the wait."""

    @functools.wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return await asyncio.wrap_future(spawn(lambda: function(*args, **kwargs)))

    return call


_shared: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
_shared_lock = threading.Lock()


def shared_loop() -> asyncio.AbstractEventLoop:
    """The loop for the coroutines of blocking callers.

    It lasts, because a tool may keep things between calls that are bound to one loop.
    """
    global _shared
    with _shared_lock:
        if _shared is None or not _shared[1].is_alive():
            loop = asyncio.new_event_loop()
            _shared = loop, threading.Thread(target=loop.run_forever, name="cavvy", daemon=True)
            _shared[1].start()
        return _shared[0]


def on_shared_loop() -> bool:
    """Whether a blocking call from this thread would hold up the shared loop."""
    return _shared is not None and _shared[1] is threading.current_thread()
