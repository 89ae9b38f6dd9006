"""The door of the service: it bounds the requests that wait."""

import contextlib
from collections.abc import Iterator

from triptych_common.errors import QueueFull
from triptych_llm.account import Account
from triptych_llm.scheduling.scheduler import Scheduler


class Admission:
    def __init__(self, scheduler: Scheduler, max_queued: int) -> None:
        self._scheduler, self._max_queued = scheduler, max_queued  # Only its lengths are read here.
        self._open_requests = 0

    @contextlib.contextmanager
    def open(self, request_id: str) -> Iterator[Account]:
        scheduler = self._scheduler
        unscheduled = self._open_requests - max(len(scheduler.running), scheduler.limits.max_seqs)
        if max(len(scheduler.waiting), unscheduled) >= self._max_queued:
            raise QueueFull(f"{self._max_queued} requests are waiting already (--max-num-queued-reqs).")
        self._open_requests += 1
        try:
            yield Account(request_id)
        finally:
            self._open_requests -= 1
