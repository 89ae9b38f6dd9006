"""A few threads for one kind of work, where small jobs pass large ones."""

import asyncio
import contextlib
import heapq
import itertools
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_YIELD_S_PER_CHARACTER = 1e-3
_MAX_YIELD_S = 10


class Lane:
    """Lets `width` jobs run at once. For use on one event loop.

    A job lets pass those that arrive within a time that grows with its size, and no others, so none starves. One that
    is cancelled while it waits never runs.
    """

    def __init__(self, width: int, name: str) -> None:
        self._free = width
        self._threads = ThreadPoolExecutor(width, name)
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @contextlib.asynccontextmanager
    async def turn(self, characters: int) -> AsyncIterator[None]:
        due = time.monotonic() + min(characters * _YIELD_S_PER_CHARACTER, _MAX_YIELD_S)
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (due, next(self._arrivals), granted))
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._free += 1
                self._grant()

    async def run(self, function: Callable[[], Result]) -> Result:
        """Calls it on a thread, during a turn. If it is abandoned, it still keeps that thread until it ends."""
        return await asyncio.wrap_future(self._threads.submit(function))

    def _grant(self) -> None:
        while self._free and self._waiting:
            _, _, granted = heapq.heappop(self._waiting)
            if not granted.cancelled():
                self._free -= 1
                granted.set_result(None)
