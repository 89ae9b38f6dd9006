"""Lets the tasks of one session wait for each other."""

import asyncio
from collections.abc import Callable


class Changes:
    """A condition variable without a lock, which code that never awaits can notify."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()
