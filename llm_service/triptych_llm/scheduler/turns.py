"""The order in which tenants are served."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable

from triptych_llm.scheduler.sequence import Sequence


class TenantTurns:
    """Counts each tenant's sequences, and says whose come first.

    The next to start is of the tenant with the fewest running, and among equals of the one that has gone longest
    without a start. So tenants get equal numbers of places, and none can starve.
    """

    def __init__(self) -> None:
        self._num_running: Counter[Hashable] = Counter()
        self._num_sequences: Counter[Hashable] = Counter()  # Only of the tenants that have any.
        self._last_start: dict[Hashable, int] = {}  # It outlives their sequences, or a pause would jump the queue.
        self._starts = itertools.count(1)

    @property
    def num_tenants(self) -> int:
        return len(self._num_sequences)

    def standing(self, tenant: Hashable) -> tuple[int, int]:
        """How well it is served now. The lowest has the next turn."""
        return self._num_running[tenant], self._last_start.get(tenant, 0)

    def add(self, sequence: Sequence) -> None:
        self._num_sequences[sequence.tenant] += 1

    def start(self, sequence: Sequence) -> None:
        self._num_running[sequence.tenant] += 1
        self._last_start[sequence.tenant] = next(self._starts)

    def remove(self, sequence: Sequence) -> None:
        """Call it while a running sequence still has its blocks."""
        tenant = sequence.tenant
        self._num_running[tenant] -= bool(sequence.block_tables)
        self._num_sequences[tenant] -= 1
        if not self._num_sequences[tenant]:
            del self._num_sequences[tenant]
            del self._num_running[tenant]

    def in_turns(self, queue: list[Sequence]) -> list[Sequence]:
        """The waiting sequences in the order in which they would start. Each tenant's keep their order."""
        if self.num_tenants < 2:
            return queue
        by_tenant = defaultdict(list)
        for sequence in queue:
            by_tenant[sequence.tenant].append(sequence)
        by_turn = defaultdict(list)
        for tenant in sorted(by_tenant, key=lambda each: self._last_start.get(each, 0)):
            for turn, sequence in enumerate(by_tenant[tenant], self._num_running[tenant]):
                by_turn[turn].append(sequence)
        return [sequence for turn in sorted(by_turn) for sequence in by_turn[turn]]
