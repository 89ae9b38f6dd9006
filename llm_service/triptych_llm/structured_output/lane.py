"""A few threads for one kind of work, where a small job need not wait for a backlog."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_SIZE_CLASS_CHARACTERS = 1024


class Lane:
    """Lets `width` jobs run at once. For use on one event loop.

    Turns go alternately to the newest of the smallest jobs, and to the oldest job, so that none starves. One that is
    cancelled while it waits never runs.
    """

    def __init__(self, width: int, name: str) -> None:
        self._free = width
        self._threads = ThreadPoolExecutor(width, name)
        self._waiting: dict[asyncio.Future[None], int] = {}  # With their size classes, in order of arrival.
        self._favours_small = itertools.cycle((False, True))

    @contextlib.asynccontextmanager
    async def turn(self, characters: int) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = characters // _SIZE_CLASS_CHARACTERS
        self._grant()
        try:
            await granted
            yield
        finally:
            self._waiting.pop(granted, None)
            if not granted.cancelled():
                self._free += 1
                self._grant()

    async def run(self, function: Callable[[], Result]) -> Result:
        """Calls it on a thread, during a turn. If it is abandoned, it still keeps that thread until it ends."""
        return await asyncio.wrap_future(self._threads.submit(function))

    def _grant(self) -> None:
        while self._free and (waiting := [each for each in self._waiting if not each.cancelled()]):
            granted = min(reversed(waiting), key=self._waiting.__getitem__) if next(self._favours_small) else waiting[0]
            del self._waiting[granted]
            self._free -= 1
            granted.set_result(None)
