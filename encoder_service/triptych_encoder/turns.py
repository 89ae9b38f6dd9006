"""The order in which queued tiles reach the tower."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

Job = TypeVar("Job")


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
