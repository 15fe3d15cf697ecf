"""The changes to files and folders, with no agent."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from typing_extensions import Unpack

from cavvy._connection import (
    RECONNECT_LIMIT,
    RECONNECT_PAUSE,
    UNREACHABLE_LIMIT,
    Connection,
    Stream,
    StrPath,
    Where,
    is_outage,
)
from cavvy._events import FileChange, Notice, change_of, notice_of
from cavvy._following import Async, Blocking, Follower
from cavvy._options import listed
from cavvy.errors import Disconnected, HarnessError
from cavvy.v1 import events_pb2, files_pb2


class _Watch(Follower[FileChange | Notice]):
    def __init__(
        self,
        path: StrPath,
        *paths: StrPath,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        track_all: bool = False,
        debounce: float | None = None,
        since: str | None = None,
        skip_ignored: bool = False,
        diffs: bool = True,
        wait_for_folder: bool = False,
        runner: str | None = None,
        **where: Unpack[Where],
    ) -> None:
        self._connection = Connection(where)
        first, *others = (
            os.fspath(it) if self._connection.remote else os.path.abspath(it)
            for it in (path, *paths)
        )
        self._request = files_pb2.WatchRequest(
            path=first,
            paths=others,
            include=listed("include", include),
            exclude=listed("exclude", exclude),
            track_all=track_all,
            since=since,
            skip_ignored=skip_ignored,
            no_diffs=not diffs,
            wait_for_folder=wait_for_folder,
            runner=runner,
        )
        if (include or exclude) and not self._connection.remote:
            with contextlib.suppress(OSError, ValueError):
                self._request.current_folder = os.getcwd()
        if debounce is not None:
            self._request.debounce.FromTimedelta(timedelta(seconds=debounce))
        self.cursor = since or ""
        """The place after the last event that was returned, for `since=`."""
        self._stream: Stream[events_pb2.Event] | None = None
        self._closed = False

    def close(self) -> None:
        """Ends the watch, from any thread."""
        self._closed = True
        if self._stream:
            self._stream.close()

    def _open(self, *, may_start: bool = True) -> Stream[events_pb2.Event]:
        if self._stream is None:
            request = self._request
            stream = self._connection.stream(
                "Watch", request, events_pb2.Event, may_start=may_start
            )
            self._stream = stream
            weakref.finalize(self, stream.close).atexit = False
            if self._closed:
                self.close()
            # The first event is the notice `watching`.
            first = stream.read()
            if first is None:
                raise Disconnected("the daemon ended the watch")
            is_new = request.since or request.paths or request.skip_ignored
            if not first.cursor and (is_new or request.HasField("debounce")):
                raise HarnessError("the daemon's watch is of an older release; upgrade it")
            request.since = first.cursor
            self.cursor = self.cursor or first.cursor
        return self._stream

    def _read(self) -> FileChange | Notice | None:
        while True:
            try:
                try:
                    return self._next_event()
                except HarnessError as error:
                    if not (self.cursor and self._stream and is_outage(error)):
                        raise
                    self._reconnect(error)
            except HarnessError:
                if self._closed:
                    return None
                raise

    def _returned(self, item: FileChange | Notice) -> FileChange | Notice:
        self.cursor = item.cursor
        return item

    def _next_event(self) -> FileChange | Notice:
        for event in self._open():
            self._request.since = event.cursor
            if event.HasField("file_change"):
                return replace(change_of(event.file_change), cursor=event.cursor, more=event.more)
            if notice := notice_of(event):
                return replace(notice, cursor=event.cursor)
        raise Disconnected("the daemon ended the watch")

    def _reconnect(self, error: HarnessError) -> None:
        began, limit = time.monotonic(), RECONNECT_LIMIT
        # A daemon that was told to stop stays stopped.
        may_start = error.reason != "SHUTTING_DOWN"
        while not self._closed and time.monotonic() < began + limit:
            time.sleep(RECONNECT_PAUSE)
            self._stream = None
            try:
                self._open(may_start=may_start)
            except HarnessError as again:
                if not is_outage(again):
                    raise
                error, may_start = again, False
                limit = UNREACHABLE_LIMIT if again.reason == "UNREACHABLE" else limit
            else:
                return
        raise error


class watch(_Watch, Blocking[FileChange | Notice]):
    """Iterates over the changes to files and folders, and over notices, until it is closed.

    It has begun once `with` is entered, or else when it is first read. `include` and `exclude`
    are patterns as in `.gitignore`, and `debounce` is in seconds. With `since`, and after a restart
    of the daemon, it gives what was missed, or else the notice `must_rescan`.
    """


class awatch(_Watch, Async[FileChange | Notice]):
    """As `watch`. Cancelling a read loses no change."""
