"""Bounded concurrency."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

Result = TypeVar("Result")


async def in_turns(calls: Iterable[Callable[[], Awaitable[Result]]], at_once: int) -> list[Result]:
    """Runs a few at a time, in order. The failure of the earliest is raised, and cancels the rest."""
    turns = asyncio.Semaphore(at_once)

    async def take_turn(call: Callable[[], Awaitable[Result]]) -> Result:
        async with turns:
            return await call()

    tasks = [asyncio.create_task(take_turn(call)) for call in calls]
    try:
        return [await task for task in tasks]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
