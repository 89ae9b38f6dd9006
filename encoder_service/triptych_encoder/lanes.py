"""The threads that decode and cut media: within a bound on their memory, and so that nobody waits for a larger job."""

import asyncio
import bisect
import contextlib
import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from triptych_common.errors import RequestError
from triptych_common.media import Modality
from triptych_common.settings import GIB, MIB
from triptych_encoder.turns import TenantPlaces

Result = TypeVar("Result")
Work = Callable[[Callable[[], bool]], Result]
"""A job. It is given `wanted`, which tells whether its result is still awaited, and may block while others run."""

_SIZE_CLASS_BYTES = (16 * MIB, 64 * MIB, 256 * MIB)  # The most that a job in each lane takes. One more has the rest.
_LANE_BYTES = GIB
_IMAGE_THREADS = 2  # Pillow cannot pause, so these jobs run to their end.
_STREAM_THREADS = 16  # For audio and video. Most of them wait for a turn.
_LONG_JOBS_AT_ONCE = 2
_SHORT_JOB_S = 1.0  # A job needs no turn before it has run this long.
_TURN_S = 0.1

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


class FairSemaphore:
    """A semaphore for threads that gives out any number of its units at a time, strictly in the order of asking."""

    def __init__(self, units: int) -> None:
        self._free = units
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, units: int) -> Iterator[None]:
        ticket = object()
        with self._changed:
            self._waiting.append(ticket)
            self._changed.wait_for(lambda: self._waiting[0] is ticket and self._free >= units)
            self._waiting.popleft()
            self._free -= units
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += units
                self._changed.notify_all()


class _Turns:
    """The turns of one modality's long jobs. Two run at a time, or one while there is a short job."""

    def __init__(self) -> None:
        self._places = FairSemaphore(_LONG_JOBS_AT_ONCE)
        self._short_jobs: set[object] = set()

    @contextlib.contextmanager
    def job(self) -> Iterator[Callable[[], None]]:
        """Yields a function that the job calls often. Once the job has proved long, it blocks between its turns."""
        job = object()
        pause_at = time.monotonic() + _SHORT_JOB_S

        def pause() -> None:
            nonlocal pause_at
            if time.monotonic() >= pause_at:
                place.close()
                place.enter_context(self._places.holding(_LONG_JOBS_AT_ONCE if self._short_jobs else 1))
                pause_at = time.monotonic() + _TURN_S

        with contextlib.ExitStack() as place:  # Among the short jobs at first, and then each turn's.
            self._short_jobs.add(job)
            place.callback(self._short_jobs.remove, job)
            yield pause


class Lane:
    """The threads for one modality's jobs of about one size.

    Those that have started hold at most _LANE_BYTES together, and a job that needs more runs alone.
    """

    def __init__(self, modality: Modality, turns: _Turns) -> None:
        num_threads = _IMAGE_THREADS if modality == Modality.IMAGE else _STREAM_THREADS
        self.cutting = TenantPlaces(num_threads)  # For callers, to bound the tiles that are cut but not queued.
        self._submitting = TenantPlaces(num_threads)
        self._threads = ThreadPoolExecutor(num_threads, modality)
        self._memory = FairSemaphore(_LANE_BYTES)
        self._turns = turns

    async def run(self, size_bytes: int, work: Work[Result], tenant: Hashable = "") -> Result:
        """Runs a job that takes that much memory. If this is cancelled, the memory counts until the job has stopped."""
        abandoned = threading.Event()
        try:
            async with self._submitting.of(tenant):
                return await asyncio.wrap_future(self._threads.submit(self._run, size_bytes, work, abandoned))
        finally:
            abandoned.set()

    def _run(self, size_bytes: int, work: Work[Result], abandoned: threading.Event) -> Result:
        with self._memory.holding(min(size_bytes, _LANE_BYTES)), self._turns.job() as pause:
            if abandoned.is_set():
                raise CancelledError
            started = time.monotonic()

            def wanted() -> bool:
                pause()
                return not abandoned.is_set()

            try:
                return work(wanted)
            except RequestError as error:
                refusal = error.anew()  # Without the traceback, which holds what was decoded.
            finally:
                is_heavy = size_bytes > _SIZE_CLASS_BYTES[-1] or time.monotonic() - started > _SHORT_JOB_S
                if is_heavy and _malloc_trim:  # The allocator would keep what was freed.
                    _malloc_trim(0)
            raise refusal


class Lanes:
    """A lane for each modality and class of size, so that a job queues only behind others like it.

    A file's size does not tell how long its audio or video takes. So those jobs start at once, and the ones that prove
    long take turns.
    """

    def __init__(self) -> None:
        self._lanes: dict[Modality, list[Lane]] = {}
        for modality in Modality:
            turns = _Turns()
            self._lanes[modality] = [Lane(modality, turns) for _ in range(len(_SIZE_CLASS_BYTES) + 1)]

    def of(self, modality: Modality, size_bytes: int) -> Lane:
        return self._lanes[modality][bisect.bisect_left(_SIZE_CLASS_BYTES, size_bytes)]
