"""A folder's changes, with no agent."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

from typing_extensions import Self, Unpack

from cavvy._connection import Connection, Stream, StrPath, Where
from cavvy._events import FileChange, Notice, change_of, notice_of
from cavvy._options import listed
from cavvy._threads import awaitable, spawn
from cavvy.errors import Disconnected, HarnessError
from cavvy.v1 import events_pb2, files_pb2


class _Watch:
    def __init__(
        self,
        path: StrPath,
        *,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        track_all: bool = False,
        **where: Unpack[Where],
    ) -> None:
        self._connection = Connection(where)
        self._request = files_pb2.WatchRequest(
            path=os.fspath(path) if self._connection.remote else os.path.abspath(path),
            include=listed("include", include),
            exclude=listed("exclude", exclude),
            track_all=track_all,
        )
        self._stream: Stream[events_pb2.Event] | None = None
        self._closed = False
        self._pending: Future[FileChange | Notice | None] | None = None

    def close(self) -> None:
        """Ends the watch, from any thread."""
        self._closed = True
        if self._stream:
            self._stream.close()

    def _open(self) -> Stream[events_pb2.Event]:
        if self._stream is None:
            self._stream = self._connection.stream("Watch", self._request, events_pb2.Event)
            weakref.finalize(self, self._stream.close).atexit = False
            if self._closed:
                self.close()
            # The first event is the notice `watching`.
            self._stream.read()
        return self._stream

    def _read(self) -> FileChange | Notice | None:
        try:
            for event in self._open():
                if event.HasField("file_change"):
                    return change_of(event.file_change)
                if notice := notice_of(event):
                    return notice
            raise Disconnected("the daemon ended the watch")
        except HarnessError:
            if self._closed:
                return None
            raise


class watch(_Watch):
    """Iterates over a folder's changes, and notices such as `rescan`, until it is closed.

    It has begun once `with` is entered, or else when it is first read. `include` and `exclude`
    are patterns as in `.gitignore`. It does not reconnect, because changes would be missing.
    """

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileChange | Notice:
        if event := self._read():
            return event
        raise StopIteration


class awatch(_Watch):
    """As `watch`. Cancelling a read loses no change."""

    async def __aenter__(self) -> Self:
        await awaitable(self._open)()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileChange | Notice:
        self._pending = self._pending or spawn(self._read)
        event = await asyncio.wrap_future(self._pending)
        self._pending = None
        if event:
            return event
        raise StopAsyncIteration
