"""Computes which tokens may come next, within a budget of CPU time for each request.

llguidance counts its work only between steps that may each take seconds, and cannot be interrupted. So masks are
computed on threads that their caller can walk away from.
"""

import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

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


class _Job(NamedTuple):
    """Some work of one request, such as masks, which one thread does in turn."""

    pieces: Sequence[Callable[[], None]]
    budget: Budget


class _Runner:
    """Takes jobs from a shared queue, on one thread, until it is given up."""

    def __init__(self, jobs: deque[_Job]) -> None:
        self._jobs = jobs
        self._lock = threading.Lock()  # So that it is never given up with a job that its caller still needs.
        self._current: tuple[Budget, int, float] | None = None  # With the thread's clock, and its reading before.
        self._is_given_up = False

    def run(self) -> None:
        clock = time.pthread_getcpuclockid(threading.get_ident()) if sys.platform == "linux" else time.CLOCK_MONOTONIC
        now = time.clock_gettime(clock)
        while job := self._next_job():
            for piece in job.pieces:
                if job.budget.is_spent:
                    break
                self._current = job.budget, clock, now
                piece()
                self._current = None
                began, now = now, time.clock_gettime(clock)
                job.budget.charge(now - began)

    def _next_job(self) -> _Job | None:
        with self._lock:
            try:
                return None if self._is_given_up else self._jobs.popleft()
            except IndexError:
                return None

    def gives_up(self) -> bool:
        """Whether its current piece has outlasted its budget. It then takes no other job."""
        with self._lock:
            if current := self._current:
                budget, clock, began = current
                if time.clock_gettime(clock) - began > budget.credit_s + budget.earned_s:
                    budget.is_spent = True
                self._is_given_up = budget.is_spent
            return self._is_given_up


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
        jobs: deque[_Job] = deque()
        for budget, own in by_request.items():
            num_jobs = min(-(-len(own) // _CHOICES_PER_THREAD), self._num_cores)
            jobs += [_Job(own[start::num_jobs], budget) for start in range(num_jobs)]
        self._finish(jobs)

    def run(self, work: Callable[[], bytes], budget: Budget) -> bytes:
        """Other work on a grammar. The result is empty if the budget was spent first."""
        results: list[bytes] = []
        self._finish(deque([_Job([lambda: results.append(work())], budget)]))
        return b"".join(results)

    def _finish(self, jobs: deque[_Job]) -> None:
        """A runner that is given up is replaced, so that other requests' jobs do not wait for it."""
        runners = dict(self._start(jobs) for _ in range(min(len(jobs), self._num_cores)))
        while runners:
            done, running = wait(runners, _POLL_S)
            for future in done:
                future.result()
            runners = dict(self._start(jobs) if runners[each].gives_up() else (each, runners[each]) for each in running)

    def _start(self, jobs: deque[_Job]) -> tuple[Future[None], _Runner]:
        runner = _Runner(jobs)
        return self._threads.submit(runner.run), runner
