"""Bounded concurrency."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

Result = TypeVar("Result")


async def in_turns(calls: Iterable[Callable[[], Awaitable[Result]]], at_once: int) -> list[Result]:
    """Runs the calls, at most `at_once` at a time, and returns their results in order.

    If any fail, the error of the first in that order is raised, and the rest are cancelled.
    """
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
