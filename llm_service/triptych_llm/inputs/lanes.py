"""The threads on which prompts are built."""

import asyncio
import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from triptych_common.cpus import max_threads
from triptych_common.media import Modality
from triptych_llm.request import Request

Result = TypeVar("Result")

_FIRST_LANE_CHARS = 2048
_READING_LANE = -1
_MAX_THREADS_PER_LANE = 4
_CHARS_PER_PART = 64
_CHARS_PER_ITEM = {Modality.IMAGE: 1024, Modality.AUDIO: 1024, Modality.VIDEO: 65536}

_USUAL_SWITCH_INTERVAL_S = sys.getswitchinterval()
_SHORT_SWITCH_INTERVAL_S = 50e-6


class PromptLanes:
    """Queues by size, each with its own threads, so that a short prompt never waits for a long one.

    Each lane takes requests up to four times the size of the lane before. Use it from the event loop.
    """

    def __init__(self) -> None:
        cores = max_threads() or os.cpu_count() or 1
        threads = min(max(1, cores // 2), _MAX_THREADS_PER_LANE)
        self._lanes: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(threads, "prompt"))
        self._num_long_prompts = 0

    async def run(self, request: Request, work: Callable[[], Result]) -> Result:
        """Does `work` in the request's lane. If it is cancelled while it waits, the work is never done."""
        doublings = (_size_chars(request) // _FIRST_LANE_CHARS).bit_length()
        return await self._run_in((doublings + 1) // 2, work)

    async def read(self, work: Callable[[], Request]) -> Request:
        """Makes a request of many parts, whose size is not known before, in a lane that is only for that."""
        return await self._run_in(_READING_LANE, work)

    async def _run_in(self, lane: int, work: Callable[[], Result]) -> Result:
        with self._sharing_the_gil() if lane else contextlib.nullcontext():
            return await asyncio.wrap_future(self._lanes[lane].submit(work))

    @contextlib.contextmanager
    def _sharing_the_gil(self) -> Iterator[None]:
        """Makes a thread that runs Python, as a template does, hand over the GIL almost as soon as another wants it.

        The engine lets go of the GIL at each operation of a step, and would otherwise wait 5 ms each time.
        """
        self._num_long_prompts += 1
        sys.setswitchinterval(_SHORT_SWITCH_INTERVAL_S)
        try:
            yield
        finally:
            self._num_long_prompts -= 1
            if not self._num_long_prompts:
                sys.setswitchinterval(_USUAL_SWITCH_INTERVAL_S)


def _size_chars(request: Request) -> int:
    """The work of building its prompt, as a length of plain text."""
    num_parts = sum(1 + len(message.parts) + len(message.calls) for message in request.messages)
    media_chars = sum(_CHARS_PER_ITEM[item.modality] for item in request.media())
    return request.characters + num_parts * _CHARS_PER_PART + media_chars
