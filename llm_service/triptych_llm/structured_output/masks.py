"""Computes which tokens may come next, within a budget of CPU time for each request.

llguidance counts its work only between steps that may each take seconds, and cannot be interrupted. So masks are
computed on threads that their caller can walk away from.
"""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from triptych_llm.structured_output.matcher import Matcher

_MAX_CREDIT_S = 0.5
_EARNED_PER_MASK_S = 0.02  # Trying every token of a large vocabulary takes a few milliseconds.
_POLL_S = 0.02
_CHOICES_PER_THREAD = 8
_SPARE_THREADS = 32  # For masks that were given up and have not ended yet.


class Budget:
    """The CPU time that one request's masks may still take. Once it is spent, it stays so."""

    def __init__(self, max_credit_s: float = _MAX_CREDIT_S, earned_s: float = _EARNED_PER_MASK_S) -> None:
        """`earned_s` is for each piece of work."""
        self.credit_s = max_credit_s
        self.earned_s = earned_s
        self._max_credit_s = max_credit_s
        self.is_spent = False
        self._lock = threading.Lock()

    def charge(self, cpu_s: float) -> None:
        with self._lock:
            self.credit_s = min(self.credit_s + self.earned_s - cpu_s, self._max_credit_s)
            if self.credit_s < 0:
                self.is_spent = True


@dataclass(eq=False)
class Position:
    """Where one output stands in the grammars that it still matches.

    Once the budget is spent, a thread may still be inside the matchers, and nobody else may touch them.
    """

    matchers: Sequence[Matcher]
    budget: Budget
    mask: bytes | None = None  # A bit for each token that any of them allows next, once that is known.

    def allows(self, token_id: int) -> bool:
        """By its mask. Without one, the budget is spent, and any token is taken and then fails."""
        return self.mask is None or bool(self.mask[token_id // 8] >> token_id % 8 & 1)

    def compute_mask(self) -> None:
        masks = [matcher.compute_bitmask() for matcher in self.matchers]
        if len(masks) > 1:
            masks = [np.bitwise_or.reduce([np.frombuffer(each, np.uint8) for each in masks]).tobytes()]
        self.mask = masks[0]


class _Job:
    """Some work of one request, such as masks, which one thread does in turn."""

    def __init__(self, work: Sequence[Callable[[], None]], budget: Budget) -> None:
        self.budget = budget
        self._work = work
        self._began: tuple[int, float] | None = None  # The thread's clock, and its reading before the current piece.

    def run(self) -> None:
        clock = time.pthread_getcpuclockid(threading.get_ident()) if sys.platform == "linux" else time.CLOCK_MONOTONIC
        for piece in self._work:
            if self.budget.is_spent:
                return
            self._began = clock, time.clock_gettime(clock)
            piece()
            cpu_s = self.current_cpu_s()
            self._began = None
            self.budget.charge(cpu_s)

    def current_cpu_s(self) -> float:
        began = self._began
        return time.clock_gettime(began[0]) - began[1] if began else 0.0


class MaskThreads:
    """Computes the masks of many outputs at once. Safe on any thread."""

    def __init__(self, num_cores: int) -> None:
        self._num_cores = num_cores
        self._threads = ThreadPoolExecutor(num_cores + _SPARE_THREADS, "mask")

    def fill(self, positions: Sequence[Position]) -> None:
        """Returns when each position has its mask, or its budget is spent."""
        by_request = defaultdict(list)
        for position in positions:
            if position.mask is None:
                by_request[position.budget].append(position.compute_mask)
        jobs: list[_Job] = []
        for budget, own in by_request.items():
            num_jobs = min(-(-len(own) // _CHOICES_PER_THREAD), self._num_cores)
            jobs += (_Job(own[start::num_jobs], budget) for start in range(num_jobs))
        self._finish(jobs)

    def run(self, work: Callable[[], bytes], budget: Budget) -> bytes:
        """Other work on a grammar. The result is empty if the budget was spent first."""
        results: list[bytes] = []
        self._finish([_Job([lambda: results.append(work())], budget)])
        return b"".join(results)

    def _finish(self, unstarted: Sequence[_Job]) -> None:
        jobs = {self._threads.submit(job.run): job for job in unstarted}
        while jobs:
            done, running = wait(jobs, _POLL_S)
            for future in done:
                future.result()
            for job in map(jobs.__getitem__, running):
                if job.current_cpu_s() > job.budget.credit_s + job.budget.earned_s:
                    job.budget.is_spent = True
            jobs = {future: jobs[future] for future in running if not jobs[future].budget.is_spent}
