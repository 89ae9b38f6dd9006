"""How a sequence holds its recurrent state, and leaves snapshots of it in the prefix cache."""

from collections import abc

from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.scheduler.block_pool import BlockPool
from triptych_llm.scheduler.branch_points import LEAST_GAIN_BLOCKS, snapshot_points
from triptych_llm.scheduler.holders import Hit, Holder
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.worker.protocol import NO_STATE, StateSlots

_ROOMY = 2 / 3  # While this much of the pool is free, answers' snapshots push out none of running prompts'.


class StateHolder(Holder):
    """Gives each sequence a slot, which its steps update in place. A block of this pool is a slot.

    A snapshot is a slot that its sequence has left for a fresh one, so nothing is copied. One is taken at the last
    block boundary before each branch point, where a step must then end. An answer may end anywhere, so it takes one at
    every boundary and drops the one before. A preempted sequence resumes from that too.

    A step with a draft also writes a fresh slot, so that the state before it is still there if the draft is rejected.
    """

    def __init__(self, size: CacheSize) -> None:
        super().__init__(BlockPool(size.total_states), size.block_size)

    def longest_hit(self, sequence: Sequence, limit: int) -> Hit:
        for position in sequence.resume_points(limit, self._block_size):
            if (slot := self.pool.find(self.key(sequence, position))) is not None:
                return Hit(position, [slot])
        return Hit(0, [])

    def num_fresh(self, sequence: Sequence, hit: Hit) -> int:
        return 1

    def start(self, sequence: Sequence, hit: Hit) -> None:
        (fresh,) = self.pool.take((), 1)
        sequence.state_slots = StateSlots(hit.blocks[0] if hit.blocks else NO_STATE, fresh)
        sequence.step_ends = snapshot_points(sequence.branch_points, hit.position, self._block_size)

    def grow(self, sequence: Sequence) -> bool:
        return True

    def lend(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """A draft ends by the next block boundary, so that the snapshots are those of an answer without drafts."""
        assert sequence.state_slots
        read, write = sequence.state_slots
        num_lent = min(num_draft_tokens, -len(sequence.token_ids) % self._block_size)
        if num_lent and read == write:
            if not self.pool.num_free:
                return 0
            sequence.state_slots = StateSlots(read, self.pool.take((), 1)[0])
        return num_lent

    def take_back(self, sequence: Sequence) -> None:
        assert sequence.state_slots
        read, write = sequence.state_slots
        if read != write and self.pool.is_private(read):
            self.pool.release([write])
            sequence.state_slots = StateSlots(read, read)

    def advance(self, sequence: Sequence, start: int, end: int, publishes: bool) -> None:
        assert sequence.state_slots
        read, written = sequence.state_slots
        if read not in (written, NO_STATE):
            self.pool.release([read])
        is_kept = publishes and not end % self._block_size and self._keep(sequence, end, written)
        sequence.state_slots = StateSlots(written, self.pool.take((), 1)[0] if is_kept else written)

    def release(self, sequence: Sequence) -> None:
        self.pool.release([slot for slot in dict.fromkeys(sequence.state_slots or ()) if slot != NO_STATE])
        sequence.state_slots = None

    def is_snapshot_coming(self, sequence: Sequence, after: int, running: abc.Iterable[Sequence]) -> bool:
        """Whether one of those is on its way to a snapshot that would save the sequence much, and is not stalled."""
        useful = range(after + LEAST_GAIN_BLOCKS * self._block_size, sequence.num_reusable_tokens + 1)
        return any(
            end in useful
            and 0 < end - other.num_computed_tokens <= other.num_ready_tokens
            and self.key(other, end) == self.key(sequence, end)
            for other in running
            for end in other.step_ends
        )

    def _keep(self, sequence: Sequence, position: int, slot: int) -> bool:
        """Makes the slot a snapshot, if one is wanted here and another slot is free."""
        is_planned = position in sequence.step_ends
        is_in_answer = position >= sequence.num_prompt_tokens and self.pool.num_free >= _ROOMY * self.pool.total
        prefix_hash = self.key(sequence, position)
        if not (is_planned or is_in_answer) or not self.pool.num_free or self.pool.find(prefix_hash) is not None:
            return False
        if not is_planned:
            self.pool.withdraw([sequence.answer_snapshot])
            sequence.answer_snapshot = prefix_hash
        self.pool.publish(slot, prefix_hash)
        return True
