"""How tenants take turns, so that the backlog of one does not delay another."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

Job = TypeVar("Job")


class TenantPlaces:
    """So many places for each tenant. In front of a queue that all share, they bound how far one tenant can fill it."""

    def __init__(self, num_places: int) -> None:
        self._num_places = num_places
        self._in_use: weakref.WeakValueDictionary[Hashable, asyncio.Semaphore] = weakref.WeakValueDictionary()

    def of(self, tenant: Hashable) -> asyncio.Semaphore:
        return self._in_use.setdefault(tenant, asyncio.Semaphore(self._num_places))


class Turns(Generic[Job]):
    """Queues of jobs. Tenants take turns job by job, and so do the queues of each."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[deque[Job]]] = {}  # The first tenant, and its first queue, are next.

    def add(self, tenant: Hashable, queue: deque[Job]) -> None:
        if queue:
            self._queues.setdefault(tenant, deque()).append(queue)

    def take(self, is_dropped: Callable[[Job], bool], suits: Callable[[Job], bool]) -> Iterator[Job]:
        """The jobs in their turns. One leaves its queue only when the next is asked for, so the reader may decline it.

        A queue whose first job does not suit is passed over, and keeps its turn.
        """
        while found := self._next(is_dropped, suits):
            tenant, place = found
            queues = self._queues[tenant]
            queue = queues[place]
            yield queue[0]
            queue.popleft()
            del queues[place]
            queues.append(queue)
            self._queues[tenant] = self._queues.pop(tenant)

    def _next(self, is_dropped: Callable[[Job], bool], suits: Callable[[Job], bool]) -> tuple[Hashable, int] | None:
        """The next job's tenant, and its queue's place. It clears away the dropped jobs and empty queues before it."""
        for tenant, queues in list(self._queues.items()):
            place = 0
            while place < len(queues):
                if not (queue := queues[place]):
                    del queues[place]
                elif is_dropped(queue[0]):
                    queue.popleft()
                elif suits(queue[0]):
                    return tenant, place
                else:
                    place += 1
            if not queues:
                del self._queues[tenant]
        return None
