"""Continuous batching with chunked prefill, prefix caching and preemption."""

import bisect
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from triptych_llm.scheduler.block_pool import BlockPool
from triptych_llm.scheduler.encoder_inputs import EmbeddingRange
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.worker.protocol import SchedulerOutput, SequenceChunk

_ARRIVAL = attrgetter("id")


@dataclass(frozen=True)
class SchedulerConfig:
    total_blocks: int
    block_size: int
    max_seqs: int  # In one step, like the next.
    max_batched_tokens: int
    prefix_caching: bool = True


class EncoderRequest(NamedTuple):
    """Embeddings that a sequence needs, and that nobody has asked for yet."""

    sequence_id: int
    ranges: list[EmbeddingRange]


class _StepBuilder:
    """Collects a step's chunks, within its budgets of tokens and sequences."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.chunks: list[SequenceChunk] = []
        self._tokens_left = config.max_batched_tokens
        self._max_seqs = config.max_seqs

    @property
    def is_full(self) -> bool:
        return not self._tokens_left or len(self.chunks) == self._max_seqs

    def offer(self, sequence: Sequence) -> None:
        """Takes as many of its ready tokens as fit."""
        if not self.is_full and (count := min(sequence.num_ready_tokens, self._tokens_left)):
            start = sequence.num_computed_tokens
            token_ids = sequence.token_ids[start : start + count]
            needs_logits = start + count == len(sequence.token_ids)
            self.chunks.append(SequenceChunk(sequence.id, start, token_ids, sequence.block_table.copy(), needs_logits))
            self._tokens_left -= count


class Scheduler:
    """Decides who runs in each step, and in which blocks. The pool must fit any one sequence.

    It is first come, first served, except that a sequence waiting for its encoder is never in another's way. It
    takes no place in the batch, and gives up its blocks to any sequence that could use them at once. It then waits
    in the queue until its embeddings have come, and keeps them. A running sequence holds blocks for all its known
    tokens, which also bounds the embeddings on their way.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.pool = BlockPool(config.total_blocks)
        self.running: list[Sequence] = []  # Both in order of arrival.
        self.waiting: list[Sequence] = []
        self.num_preemptions = 0
        self._encoder_requests: list[EncoderRequest] = []

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_ARRIVAL)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, whether it finished, failed, was cancelled or is being preempted."""
        (self.running if sequence.block_table else self.waiting).remove(sequence)
        self.pool.release(sequence.block_table)
        sequence.block_table = []
        sequence.num_computed_tokens = 0

    def schedule(self) -> SchedulerOutput:
        """The next step: every decoding sequence, then prefills in order of arrival."""
        for sequence in list(self.running):
            self._grow(sequence)
        step = _StepBuilder(self.config)
        for sequence in sorted(self.running, key=lambda sequence: not sequence.is_decoding):
            step.offer(sequence)
        self._admit(step)
        return SchedulerOutput(step.chunks)

    def take_encoder_requests(self) -> list[EncoderRequest]:
        """Those of the sequences that were admitted since the last call."""
        requests, self._encoder_requests = self._encoder_requests, []
        return requests

    def update(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Records a sequence's progress, and offers the blocks that it has filled to the prefix cache."""
        size = self.config.block_size
        first = sequence.slots_for(sequence.num_computed_tokens) // size
        end = sequence.slots_for(num_computed_tokens) // size
        sequence.num_computed_tokens = num_computed_tokens
        if end > first and self._caches(sequence):
            hashes = sequence.block_hashes(first, end, size)
            for block, block_hash in zip(sequence.block_table[first:end], hashes, strict=True):
                self.pool.publish(block, block_hash)

    def _caches(self, sequence: Sequence) -> bool:
        return self.config.prefix_caching or sequence.shares_blocks

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-sequence.slots_for(len(sequence.token_ids)) // self.config.block_size)

    def _tokens_in(self, sequence: Sequence, hits: list[int]) -> int:
        return sequence.tokens_in(len(hits) * self.config.block_size)

    def _grow(self, sequence: Sequence) -> None:
        """Finds blocks for its newest tokens. If none is free, it preempts a stalled sequence or else the youngest."""
        while 0 < len(sequence.block_table) < self._blocks_for(sequence):
            if self.pool.num_free:
                sequence.block_table += self.pool.take((), 1)
            else:
                self._preempt(max(self.running, key=lambda other: (not other.num_ready_tokens, other.id)))

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        sequence.num_preemptions += 1
        self.num_preemptions += 1

    def _admit(self, step: _StepBuilder) -> None:
        """Starts waiting sequences, while the step has room and their whole prompts fit."""
        encoder_is_behind = False  # Then later sequences that need it keep their place in the queue.
        for sequence in list(self.waiting):
            if step.is_full:
                return
            if sequence.encoder_inputs.num_awaited:
                encoder_is_behind = True
                continue
            hits = self._prefix_hits(sequence)
            fresh = self._blocks_for(sequence) - len(hits)
            needs_encoder = sequence.encoder_inputs.first_absent(self._tokens_in(sequence, hits)) is not None
            if needs_encoder and encoder_is_behind:
                continue
            if shortfall := self.pool.shortfall(hits, fresh):
                stalled = [other for other in self.running if not other.num_ready_tokens]
                if sum(len(other.block_table) for other in stalled) < shortfall:
                    return  # The blocks are in real use. Nobody passes, so that a long prompt gets its turn.
                encoder_is_behind = True
                if needs_encoder:
                    continue
                while stalled and self.pool.shortfall(hits, fresh):
                    self._preempt(stalled.pop())
                if self.pool.shortfall(hits, fresh):  # They shared their blocks with others.
                    return
            self._start(sequence, hits, fresh)
            step.offer(sequence)

    def _prefix_hits(self, sequence: Sequence) -> list[int]:
        """The cached blocks that it can start from. Its last token is always computed, for the logits."""
        size = self.config.block_size
        reusable = sequence.slots_for(len(sequence.token_ids) - 1) // size if self._caches(sequence) else 0
        return self.pool.lookup(sequence.block_hashes(0, reusable, size))

    def _start(self, sequence: Sequence, hits: list[int], fresh: int) -> None:
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_ARRIVAL)
        sequence.block_table = self.pool.take(hits, fresh)
        sequence.num_computed_tokens = self._tokens_in(sequence, hits)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        if ranges := sequence.encoder_inputs.request(sequence.num_computed_tokens):
            self._encoder_requests.append(EncoderRequest(sequence.id, ranges))
