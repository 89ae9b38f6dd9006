"""Hears several passages of a recording at once, and gives what was heard in the recording's order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Generic, TypeVar

from triptych_common.media import REREAD_SAMPLES
from triptych_llm.serving.speech.whisper.passages import Passage

Heard = TypeVar("Heard")


class _Hearing(Generic[Heard]):
    """A passage's task, and its results until their turn comes."""

    def __init__(self, passage: Passage, results: AsyncIterator[Heard]) -> None:
        self.passage = passage
        self.results: asyncio.Queue[Heard | None] = asyncio.Queue()  # None says that the task has ended.
        self.task = asyncio.create_task(self._collect(results))
        self.task.add_done_callback(lambda _: self.results.put_nowait(None))

    async def _collect(self, results: AsyncIterator[Heard]) -> None:
        async for each in results:
            self.results.put_nowait(each)


async def hear_in_order(
    passages: Iterator[Passage], hear: Callable[[Passage], AsyncIterator[Heard]], at_once: Callable[[], int]
) -> AsyncGenerator[Heard, None]:
    """The results of `hear` for each passage. An error is raised in its turn. Closing it cancels all that has begun.

    `at_once` is asked again after each result. Passages that are heard together lie within REREAD_SAMPLES.
    """
    begun: deque[_Hearing[Heard]] = deque()
    following = next(passages, None)
    try:
        while following or begun:
            while following and (not begun or (len(begun) < at_once() and _is_near(begun[0].passage, following))):
                begun.append(_Hearing(following, hear(following)))
                following = next(passages, None)
            if (result := await begun[0].results.get()) is None:
                begun.popleft().task.result()
            else:
                yield result
    finally:
        for each in begun:
            each.task.cancel()
        await asyncio.gather(*(each.task for each in begun), return_exceptions=True)


def _is_near(first: Passage, last: Passage) -> bool:
    return last.samples.stop - first.samples.start <= REREAD_SAMPLES
