"""Sharing of the event loop. Reading items that are ready, or sending to a fast client, never suspends by itself."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import TypeVar

Item = TypeVar("Item")

EVENTS_PER_TURN = 128
CHARS_PER_TURN = 64 << 10


async def taking_turns(
    items: AsyncIterable[Item], per_turn: int, size: Callable[[Item], int] = lambda _: 1
) -> AsyncIterator[Item]:
    """Yields the items, and lets other tasks run each time that their sizes add up to `per_turn`."""
    total = 0
    async for item in items:
        yield item
        total += size(item)
        if total >= per_turn:
            total = 0
            await asyncio.sleep(0)
