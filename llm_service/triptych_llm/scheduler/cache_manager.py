"""All that sequences hold of the KV cache, whatever kinds of cache the model's layers keep."""

from collections import abc
from typing import NamedTuple

from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.scheduler.block_pool import BlockPool
from triptych_llm.scheduler.branch_points import branch_points
from triptych_llm.scheduler.holders import FREED, FullHolder, Hit, Holder, WindowHolder
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.scheduler.state_holder import StateHolder
from triptych_llm.worker.protocol import SequenceChunk


class Claim(NamedTuple):
    """What a waiting sequence would start with. It is good until another sequence starts or grows."""

    sequence: Sequence
    num_cached_tokens: int
    hits: list[Hit]  # Of each holder.
    seen: int  # How far the first holder alone could have resumed.


class CacheManager:
    """Has a Holder for each block table, which all draw on one pool, and one for recurrent states."""

    def __init__(self, size: CacheSize, prefix_caching: bool) -> None:
        self.pool = BlockPool(size.total_blocks)
        self._size = size
        self._prefix_caching = prefix_caching
        self._holders: list[Holder] = [
            WindowHolder(size, table, self.pool, window) if window else FullHolder(size, table, self.pool)
            for table, (window, _) in enumerate(size.tables)
        ]
        self._states = StateHolder(size) if size.total_states else None
        if self._states:
            self._holders.append(self._states)
        self._num_running = 0

    @property
    def usage(self) -> float:
        """The share that is held, of the blocks or of the states that sequences may have, whichever is more."""
        of_states = self._num_running / self._size.max_stateful_sequences if self._states else 0.0
        return max(1 - self.pool.num_free / self.pool.total, of_states)

    def blocks_for(self, sequence: Sequence) -> int:
        """The most blocks that it holds for its known tokens."""
        step_tokens = self._size.step_tokens_with(sequence.longest_whole_run)
        return self._size.blocks_for(sequence.slots_for(len(sequence.token_ids)), step_tokens)

    def blocks_held(self, sequences: abc.Iterable[Sequence]) -> int:
        return sum(len(table) - table.count(FREED) for each in sequences for table in each.block_tables)

    def claim(self, sequence: Sequence) -> Claim:
        """Finds the longest prefix for which every kind of cache has what it needs."""
        limit = sequence.slots_for(sequence.num_reusable_tokens) if self._caches(sequence) else 0
        seen = None
        while True:
            hits = []
            for holder in self._holders:
                hits.append(holder.longest_hit(sequence, limit))
                limit = hits[-1].position
            seen = seen or hits[0].position
            if hits[0].position == limit:
                return Claim(sequence, sequence.tokens_in(limit), hits, seen)

    def is_early(self, claim: Claim, running: abc.Iterable[Sequence]) -> bool:
        """Whether it should wait for a snapshot. Blocks can be shared as they fill, but that is all or nothing."""
        if not (self._states and self._caches(claim.sequence)):
            return False
        return self._states.is_snapshot_coming(claim.sequence, claim.num_cached_tokens, running)

    def fits(self, claim: Claim) -> bool:
        return not (self._blocks_short(claim) or self.states_short(claim))

    def is_kept_out_by(self, claim: Claim, others: abc.Sequence[Sequence]) -> bool:
        """Whether those hold as much as it lacks. They may share that with yet others."""
        return self._blocks_short(claim) <= self.blocks_held(others) and self.states_short(claim) <= len(others)

    def states_short(self, claim: Claim) -> int:
        """How many more state slots it would need."""
        if not self._states:
            return 0
        too_many = self._num_running + 1 - self._size.max_stateful_sequences
        return max(too_many, self._states.pool.shortfall(claim.hits[-1].blocks, 1))

    def start(self, claim: Claim) -> None:
        """The claim must fit."""
        sequence = claim.sequence
        sequence.num_computed_tokens = claim.num_cached_tokens
        if self._caches(sequence):
            sequence.branch_points = branch_points(sequence, claim.hits[0].position, claim.seen, self._size.block_size)
        for holder, hit in zip(self._holders, claim.hits, strict=True):  # First, so that no fresh block evicts them.
            holder.pool.take(hit.blocks, 0)
            if hit.partial is not None:
                holder.pool.release(holder.pool.take([hit.partial], 0))  # That counts as a use.
        for holder, hit in zip(self._holders, claim.hits, strict=True):
            holder.start(sequence, hit)
        self._num_running += 1

    def grow(self, sequence: Sequence) -> bool:
        """Takes the blocks for its next step, and says whether there were enough."""
        for holder in self._holders:  # noqa: SIM110  # A generator would slow every step.
            if not holder.grow(sequence):
                return False
        return True

    def lend(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """Finds room for a draft in what is free, and says for how many of its tokens. `advance` takes that back."""
        for holder in reversed(self._holders):  # A state allows the fewest.
            num_draft_tokens = holder.lend(sequence, num_draft_tokens)
        if not num_draft_tokens:
            self._take_back(sequence)
        return num_draft_tokens

    def advance(self, sequence: Sequence, chunk: SequenceChunk) -> None:
        """Records a step, once the sequence has its new tokens. Of a draft, only what is among those counts.

        What is finished goes to the prefix cache, and what is needed no more is freed. A recurrent state cannot drop
        its last tokens, so there a rejection undoes the whole chunk, and the next one has the accepted tokens again.
        """
        start = sequence.num_computed_tokens
        end = min(chunk.end, len(sequence.token_ids) - 1)
        if self._states and end < chunk.end:
            sequence.num_undone_tokens = end - start
        else:
            sequence.num_undone_tokens = 0
            sequence.num_computed_tokens = end
            for holder in self._holders:
                holder.advance(sequence, sequence.slots_for(start), sequence.slots_for(end), self._caches(sequence))
        if chunk.num_draft_tokens:
            self._take_back(sequence)

    def withdraw(self, sequence: Sequence, num_tokens: int) -> None:
        """Takes the prefixes of its first tokens out of the prefix cache, even those that it holds no more."""
        points = sequence.hashed_points(0, sequence.slots_for(num_tokens), self._size.block_size)
        for holder in self._holders:
            holder.pool.withdraw(holder.key(sequence, position) for position in points)

    def release(self, sequence: Sequence) -> None:
        """Frees all that a running sequence holds."""
        for holder in reversed(self._holders):  # The first table's blocks are evicted last: they show what was seen.
            holder.release(sequence)
        sequence.block_tables = []
        sequence.num_computed_tokens = sequence.num_undone_tokens = 0
        self._num_running -= 1

    def _take_back(self, sequence: Sequence) -> None:
        for holder in self._holders:
            holder.take_back(sequence)

    def _caches(self, sequence: Sequence) -> bool:
        return self._prefix_caching or sequence.shares_blocks

    def _blocks_short(self, claim: Claim) -> int:
        shared = []
        fresh = 0
        for holder, hit in zip(self._holders, claim.hits, strict=True):
            if holder.pool is self.pool:
                shared += hit.blocks
                fresh += holder.num_fresh(claim.sequence, hit)
        return self.pool.shortfall(shared, fresh)
