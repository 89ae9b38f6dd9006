"""How many requests may be in flight, and when the next may start."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from time import monotonic

_CALM_PAUSES = 10  # After a refusal, the window stays narrow for this many times the pause that was asked for.


class Window:
    """A limit on requests in flight. It falls to what a full server has taken, and later grows back to its ceiling."""

    def __init__(self, ceiling: int) -> None:
        self.limit = ceiling
        self.in_flight = 0
        self._ceiling = ceiling
        self._paused_until = 0.0
        self._narrow_until = 0.0
        self._is_closed = False
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Waits for a free place and for the end of any pause, and holds the place. Leaving it never waits."""
        while True:
            if (pause_s := self._paused_until - monotonic()) > 0:
                await asyncio.sleep(pause_s)
            elif self._is_closed or self.in_flight >= self.limit:
                await self._next_change()
            else:
                break
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
            self._changed.set()

    def pause(self, seconds: float) -> None:
        """Lets no request start for so long."""
        self._paused_until = max(self._paused_until, monotonic() + seconds)

    def narrow(self, pause_s: float) -> None:
        """Takes in that the server was too full for a request, which has left its place."""
        self.limit = max(1, min(self.limit, self.in_flight))
        self._narrow_until = monotonic() + _CALM_PAUSES * pause_s

    def widen(self) -> None:
        """Takes in an answer. One more place for each doubles the window in the time that a request takes."""
        if monotonic() >= self._narrow_until:
            self.limit = min(self.limit + 1, self._ceiling)
            self._changed.set()

    async def close(self) -> None:
        """Lets no more requests start, and waits for those in flight."""
        self._is_closed = True
        while self.in_flight:
            await self._next_change()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
