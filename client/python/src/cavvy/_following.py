"""Iteration and `with` for the streams that go on until they are closed."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Generic, TypeVar

from typing_extensions import Self

from cavvy._threads import awaitable, spawn

Item = TypeVar("Item")


class Follower(ABC, Generic[Item]):
    @abstractmethod
    def close(self) -> None:
        """Ends the iteration, from any thread."""

    @abstractmethod
    def _open(self) -> object:
        """Begins the stream, unless it has begun."""

    @abstractmethod
    def _read(self) -> Item | None:
        """Waits for the next item. There is none once it is closed."""

    def _returned(self, item: Item) -> Item:
        """Sees each item as the caller gets it."""
        return item


class Blocking(Follower[Item]):
    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if item := self._read():
            return self._returned(item)
        raise StopIteration


class Async(Follower[Item]):
    _pending: Future[Item | None] | None = None

    async def __aenter__(self) -> Self:
        await awaitable(self._open)()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        self._pending = self._pending or spawn(self._read)
        item = await asyncio.wrap_future(self._pending)
        self._pending = None
        if item:
            return self._returned(item)
        raise StopAsyncIteration
