"""Concurrent work: a bound on it, and what follows when a service's own fails."""

import asyncio
import concurrent.futures
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

logger = logging.getLogger(__name__)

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


def exit_if_fails(work: asyncio.Future[None] | concurrent.futures.Future[None], name: str) -> None:
    """Ends the process if `work` raises. Without it the service would look healthy, and nothing would restart it."""

    def check(_: object) -> None:
        if not work.cancelled() and (error := work.exception()):
            logger.critical("%s cannot go on, so the service exits", name, exc_info=error)
            os._exit(1)

    work.add_done_callback(check)
