"""How a sequence holds blocks for attention: all of them, or those within a window."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.scheduler.block_pool import BlockPool
from triptych_llm.scheduler.branch_points import REWRITTEN_TOKENS
from triptych_llm.scheduler.sequence import Sequence

FREED = -1
"""Stands in a block table for a block that has left the window."""


class Hit(NamedTuple):
    """What the prefix cache has of one kind, for a sequence to start at `position`."""

    position: int
    blocks: list[int]  # To share. The last ends at the position, or before `partial`.
    partial: int | None = None  # The block in which the position lies, to copy.


class Holder(ABC):
    """Takes and frees one kind of cache for all sequences. Its positions count slots, which are mostly tokens."""

    def __init__(self, pool: BlockPool, block_size: int, name: bytes = b"") -> None:
        """Holders that share a pool have different names."""
        self.pool = pool
        self._block_size = block_size
        self._name = name

    def key(self, sequence: Sequence, position: int) -> bytes:
        """That of the sequence's prefix in the pool."""
        return sequence.prefix_hash(position, self._block_size) + self._name

    @abstractmethod
    def longest_hit(self, sequence: Sequence, limit: int) -> Hit:
        """The one at the last of its resume points, up to `limit`, for which all is cached."""

    @abstractmethod
    def num_fresh(self, sequence: Sequence, hit: Hit) -> int:
        """How many blocks `start` takes."""

    @abstractmethod
    def start(self, sequence: Sequence, hit: Hit) -> None:
        """Gives it the hit's blocks, which are held for it already, and fresh ones."""

    @abstractmethod
    def grow(self, sequence: Sequence) -> bool:
        """Takes what its next step needs, and says whether there was enough."""

    @abstractmethod
    def lend(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """Takes what is free for a draft in its next step, and says how many of those tokens that is enough for."""

    @abstractmethod
    def take_back(self, sequence: Sequence) -> None:
        """Frees what it has lent for tokens that were rejected."""

    @abstractmethod
    def advance(self, sequence: Sequence, start: int, end: int, publishes: bool) -> None:
        """After a step that computed [start, end): offers what is finished, and frees what is needed no more."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Frees all that it holds."""


class FullHolder(Holder):
    """Fills one of each sequence's block tables, for all its known tokens.

    A block is in the prefix cache under the hash of each resume point in it, so a hit may end within a block.
    """

    def __init__(self, size: CacheSize, table: int, pool: BlockPool) -> None:
        super().__init__(pool, size.block_size, bytes(table))
        self._size = size
        self._table = table
        self._packing = size.tables[table].packing
        self._block_slots = size.block_size * self._packing

    def longest_hit(self, sequence: Sequence, limit: int) -> Hit:
        blocks = self._lookup(sequence, range(limit // self._block_slots))
        limit = min(limit, (len(blocks) + 1) * self._block_slots - 1)
        for position in sequence.resume_points(limit, self._block_size):
            whole, rest = divmod(position, self._block_slots)
            partial = self._find(sequence, position) if rest else None
            if not rest or partial is not None:
                return Hit(position, blocks[:whole], partial)
        return Hit(0, [])

    def num_fresh(self, sequence: Sequence, hit: Hit) -> int:
        return -(-self._slots_to_hold(sequence, hit.position) // self._block_slots) - hit.position // self._block_slots

    def start(self, sequence: Sequence, hit: Hit) -> None:
        freed = [FREED] * (hit.position // self._block_slots - len(hit.blocks))
        fresh = self.pool.take((), self.num_fresh(sequence, hit))
        sequence.block_tables.append(freed + hit.blocks + fresh)
        if hit.partial is not None:
            self.pool.copies[fresh[0]] = hit.partial

    def grow(self, sequence: Sequence) -> bool:
        return self._extend(sequence, self._slots_to_hold(sequence, sequence.num_computed_tokens))

    def lend(self, sequence: Sequence, num_draft_tokens: int) -> int:
        known = sequence.slots_for(len(sequence.token_ids))
        self._extend(sequence, known + num_draft_tokens)
        return min(num_draft_tokens, len(sequence.block_tables[self._table]) * self._block_slots - known)

    def take_back(self, sequence: Sequence) -> None:
        table = sequence.block_tables[self._table]
        num_kept = -(-sequence.slots_for(len(sequence.token_ids)) // self._block_slots)
        self.pool.release(table[num_kept:])
        del table[num_kept:]

    def advance(self, sequence: Sequence, start: int, end: int, publishes: bool) -> None:
        size = self._block_size
        if publishes and (end // size > start // size or sequence.whole_runs):
            table = sequence.block_tables[self._table]
            for position in sequence.hashed_points(start, end, size):
                self.pool.publish(table[(position - 1) // self._block_slots], self.key(sequence, position))

    def release(self, sequence: Sequence) -> None:
        self.pool.release([block for block in sequence.block_tables[self._table] if block != FREED])

    def _extend(self, sequence: Sequence, num_slots: int) -> bool:
        """Takes free blocks until its table has that many slots, and says whether there were enough."""
        table = sequence.block_tables[self._table]
        while len(table) * self._block_slots < num_slots:
            if not self.pool.num_free:
                return False
            table += self.pool.take((), 1)
        return True

    def _slots_to_hold(self, sequence: Sequence, position: int) -> int:
        """How far its table must reach, once it is computed up to `position`."""
        return sequence.slots_for(len(sequence.token_ids))

    def _find(self, sequence: Sequence, position: int) -> int | None:
        return self.pool.find(self.key(sequence, position))

    def _lookup(self, sequence: Sequence, numbers: range) -> list[int]:
        """The cached blocks for these places of its table, up to the first that is missing."""
        hashes = sequence.block_hashes(numbers.start * self._packing, numbers.stop * self._packing, self._block_size)
        ends = hashes[self._packing - 1 :: self._packing]
        return self.pool.lookup((each + self._name for each in ends) if self._name else ends)


class WindowHolder(FullHolder):
    """Fills a block table only from the start of the window to the end of the next step.

    A hit needs only the window before it. So a freed block stays in the prefix cache as any other if it is in the
    window before a branch point. Otherwise it is the first to be evicted, and a long prompt recycles its own blocks.
    """

    def __init__(self, size: CacheSize, table: int, pool: BlockPool, window: int) -> None:
        super().__init__(size, table, pool)
        self._window = window

    def longest_hit(self, sequence: Sequence, limit: int) -> Hit:
        for position in sequence.resume_points(limit, self._block_size):
            whole, rest = divmod(position, self._block_slots)
            numbers = range(self._first_block(position), whole)
            blocks = self._lookup(sequence, numbers)
            partial = self._find(sequence, position) if rest else None
            if len(blocks) == len(numbers) and (not rest or partial is not None):
                return Hit(position, blocks, partial)
        return Hit(0, [])

    def advance(self, sequence: Sequence, start: int, end: int, publishes: bool) -> None:
        super().advance(sequence, start, end, publishes)
        table = sequence.block_tables[self._table]
        for number in range(self._first_block(start), self._first_block(end)):
            self.pool.release([table[number]], evict_first=not self._is_before_branch(sequence, number))
            table[number] = FREED

    def _slots_to_hold(self, sequence: Sequence, position: int) -> int:
        """It takes as many blocks at the start as it will ever hold, so that a long prompt is not preempted."""
        step_tokens = self._size.step_tokens_with(sequence.longest_whole_run)
        return min(len(sequence.token_ids), max(position, self._window - 1) + step_tokens)

    def _first_block(self, position: int) -> int:
        """The first that the token at `position` sees."""
        return max(0, position + 1 - self._window) // self._block_slots

    def _is_before_branch(self, sequence: Sequence, number: int) -> bool:
        size = self._block_size
        return any(
            self._first_block(point - size) <= number <= (point + REWRITTEN_TOKENS) // self._block_slots
            for point in sequence.branch_points
        )
