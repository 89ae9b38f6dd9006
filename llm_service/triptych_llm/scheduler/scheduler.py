"""Continuous batching with chunked prefill, prefix caching and preemption."""

import bisect
from dataclasses import dataclass, field
from operator import attrgetter

from triptych_llm.scheduler.block_pool import BlockPool
from triptych_llm.scheduler.encoder_inputs import RowRange
from triptych_llm.scheduler.sequence import Sequence

_ARRIVAL = attrgetter("arrival")


@dataclass(frozen=True)
class Limits:
    total_blocks: int
    block_size: int
    max_seqs: int
    max_batched_tokens: int
    prefix_caching: bool = True


@dataclass
class Step:
    tokens_left: int
    seqs_left: int
    work: dict[Sequence, int] = field(default_factory=dict)  # How many tokens of each to compute.
    row_requests: dict[Sequence, list[RowRange]] = field(default_factory=dict)

    @property
    def full(self) -> bool:
        return not (self.tokens_left and self.seqs_left)

    def offer(self, sequence: Sequence) -> None:
        if not self.full and (count := min(sequence.ready, self.tokens_left)):
            self.work[sequence] = count
            self.tokens_left -= count
            self.seqs_left -= 1


class Scheduler:
    """First come, first served, except that a sequence waiting for its encoder is never in another's way.

    It takes no place in the batch, and gives up its blocks to any sequence that could use them at once. It
    then waits in the queue until its rows have come, and keeps them. A running sequence holds blocks for all
    its known tokens, which also bounds the rows on their way. The pool must fit any one sequence.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.total_blocks)
        self.running: list[Sequence] = []  # Both in order of arrival.
        self.waiting: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_ARRIVAL)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, whether it finished, failed, was cancelled or is being preempted."""
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def schedule(self) -> Step:
        for sequence in list(self.running):
            self._grow(sequence)
        step = Step(self.limits.max_batched_tokens, self.limits.max_seqs)
        for sequence in sorted(self.running, key=lambda sequence: not sequence.decoding):
            step.offer(sequence)
        self._admit(step)
        return step

    def record(self, sequence: Sequence, count: int) -> None:
        """`count` more of its tokens have been computed."""
        size = self.limits.block_size
        first, end = sequence.slots(sequence.computed) // size, sequence.slots(sequence.computed + count) // size
        sequence.computed += count
        if end > first and self._caches(sequence):
            for block, block_hash in zip(
                sequence.blocks[first:end], sequence.block_hashes(first, end, size), strict=True
            ):
                self.pool.publish(block, block_hash)

    def _caches(self, sequence: Sequence) -> bool:
        return self.limits.prefix_caching or sequence.shares_blocks

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-sequence.slots(len(sequence.tokens)) // self.limits.block_size)

    def _tokens_in(self, sequence: Sequence, hits: list[int]) -> int:
        return sequence.tokens_in(len(hits) * self.limits.block_size)

    def _grow(self, sequence: Sequence) -> None:
        """Finds a block for its newest token. The victim is a stalled sequence, or else the youngest."""
        while 0 < len(sequence.blocks) < self._blocks_for(sequence):
            if self.pool.free:
                sequence.blocks += self.pool.take((), 1)
            else:
                self._preempt(max(self.running, key=lambda other: (not other.ready, other.arrival)))

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        sequence.preemptions += 1
        self.preemptions += 1

    def _admit(self, step: Step) -> None:
        encoder_is_behind = False  # Then later sequences that need it keep their place in the queue.
        for sequence in list(self.waiting):
            if step.full:
                return
            if sequence.rows.awaited:
                encoder_is_behind = True
                continue
            hits = self._prefix_hits(sequence)
            fresh = self._blocks_for(sequence) - len(hits)
            needs_rows = sequence.rows.first_absent(self._tokens_in(sequence, hits)) is not None
            if needs_rows and encoder_is_behind:
                continue
            if shortfall := self.pool.shortfall(hits, fresh):
                stalled = [other for other in self.running if not other.ready]
                if sum(len(other.blocks) for other in stalled) < shortfall:
                    return  # The blocks are in real use. Nobody passes, so that a long prompt gets its turn.
                encoder_is_behind = True
                if needs_rows:
                    continue
                while stalled and self.pool.shortfall(hits, fresh):
                    self._preempt(stalled.pop())
                if self.pool.shortfall(hits, fresh):  # They shared their blocks with others.
                    return
            self._start(sequence, hits, fresh, step)

    def _prefix_hits(self, sequence: Sequence) -> list[int]:
        """The last token is always computed, for its logits."""
        size = self.limits.block_size
        reusable = sequence.slots(len(sequence.tokens) - 1) // size if self._caches(sequence) else 0
        return self.pool.lookup(sequence.block_hashes(0, reusable, size))

    def _start(self, sequence: Sequence, hits: list[int], fresh: int, step: Step) -> None:
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_ARRIVAL)
        sequence.blocks = self.pool.take(hits, fresh)
        sequence.computed = self._tokens_in(sequence, hits)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        if ranges := sequence.rows.ask(sequence.computed):
            step.row_requests[sequence] = ranges
        step.offer(sequence)
