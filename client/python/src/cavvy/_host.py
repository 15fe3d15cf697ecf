"""Runs the caller's tools, continuation and approval handler for one turn."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

import pydantic_core

from cavvy._connection import Connection
from cavvy._events import Approval, refuse_unanswered
from cavvy._options import ApprovalHandler, Continuation, Tools
from cavvy._threads import on_shared_loop, promise, shared_loop, spawn
from cavvy.v1.supervision_pb2 import ContinuationRequest, ReplyRequest, ToolRequest

# How many tools of one turn run at once. Further calls wait in line.
RUNNING_LIMIT = 64
# The longest reply that the API takes, in bytes.
REPLY_LIMIT = 1 << 20
# How many seconds the daemon waits for a tool that has no timeout of its own.
DEFAULT_TIMEOUT = 600

log = logging.getLogger("cavvy")


@dataclass
class Callbacks:
    """The caller's tools, continuation and approval handler.

    Each call gets a thread, and the context variables of the call that began the turn.
    """

    connection: Connection
    tools: Tools = field(default_factory=dict)
    continuation: Continuation | None = None
    on_approval: ApprovalHandler | None = None

    def begin(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Notes where the turn was begun. `loop` is an asynchronous caller's."""
        self._loop, self._blocks_shared_loop = loop, on_shared_loop()
        self._context = contextvars.copy_context()
        self._permits = threading.Semaphore(RUNNING_LIMIT)
        self._ended: Future[Any] = promise()

    def end(self) -> None:
        """Cancels the coroutines under way. A plain function cannot be stopped, and is left."""
        self._ended.set_result(None)

    def run_tool(self, request: ToolRequest, *, is_old: bool) -> None:
        def work() -> object:
            tool = self.tools.get((request.agent, request.name))
            if tool is None:
                raise LookupError(f"this client does not run the tool {request.name}")
            if is_old:
                raise RuntimeError("the client was restarted during this call, which may have run")
            deadline = time.monotonic() + (tool.timeout or DEFAULT_TIMEOUT)
            with self._permits:
                if self._ended.done() or time.monotonic() >= deadline:
                    raise TimeoutError("the call was given up before it began")
                return self._resolve(tool._call(request.input_json), deadline)

        self._reply(request.id, work)

    def run_continuation(self, request: ContinuationRequest) -> None:
        def work() -> object:
            text = self._resolve(self.continuation(request.text)) if self.continuation else None
            if text and not isinstance(text, str):
                raise TypeError(f"a continuation returns text or None, not {text!r}")
            return text or ""

        self._reply(request.id, work)

    def ask(self, approval: Approval) -> None:
        def work(handler: ApprovalHandler) -> None:
            try:
                decision = self._resolve(handler(approval))
                always = isinstance(decision, str) and decision == "always"
                if decision is True or always:
                    approval.allow(always=always)
                elif decision is not False and decision is not None:
                    raise TypeError(f'only True and "always" approve, not {decision!r}')
            except BaseException:
                if not self._ended.done():
                    log.warning("on_approval failed, so it allowed nothing", exc_info=True)
            refuse_unanswered(approval, "on_approval did not allow it")

        if handler := self.on_approval:
            spawn(lambda: self._context.copy().run(work, handler))

    def _reply(self, request: str, work: Callable[[], object]) -> None:
        def answer() -> None:
            try:
                value, failed = self._context.copy().run(work), False
                if not isinstance(value, str):
                    value = pydantic_core.to_json(value, serialize_unknown=True).decode()
            except BaseException as error:
                log.info("a callback failed", exc_info=True)
                value, failed = f"{type(error).__name__}: {error}", True
            data = value.encode(errors="replace")
            if len(data) > REPLY_LIMIT:
                data, failed = b"the reply has %d bytes, and the limit is 1 MiB" % len(data), True
            if not self._ended.done():
                reply = ReplyRequest(id=request, text=data.decode(), is_error=failed)
                self.connection.call_best_effort("Reply", reply)

        spawn(answer)

    def _resolve(self, value: object, deadline: float | None = None) -> object:
        """Awaits what a callback returned, if that can be awaited."""
        if not inspect.isawaitable(value):
            return value
        if self._loop is None and self._blocks_shared_loop:
            return asyncio.run(_awaited(value))
        future = asyncio.run_coroutine_threadsafe(_awaited(value), self._loop or shared_loop())
        left = None if deadline is None else deadline - time.monotonic()
        # `wait` does not notice a future that its loop has cancelled, but a callback does.
        over = promise()
        future.add_done_callback(over.set_result)
        wait([over, self._ended], left, FIRST_COMPLETED)
        if future.cancel():
            raise TimeoutError("the call took too long, or was cancelled")
        return future.result()


async def _awaited(value: Awaitable[object]) -> object:
    try:
        return await value
    except SystemExit as error:
        # It would stop the loop, which other turns share.
        raise RuntimeError(f"the callback exited with {error.code!r}") from error
