"""Continuous batching with chunked prefill, prefix caching and preemption."""

import bisect
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.scheduler.cache_manager import CacheManager, Claim
from triptych_llm.scheduler.drafts import DraftPlanner
from triptych_llm.scheduler.encoder_inputs import EncoderRequest
from triptych_llm.scheduler.lookahead import EncoderLookahead
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.scheduler.step_builder import StepBuilder
from triptych_llm.scheduler.turns import TenantTurns
from triptych_llm.worker.protocol import SchedulerOutput, SequenceChunk

_ARRIVAL = attrgetter("arrival")
_RANK = attrgetter("rank")
_PASSING_SHARE = 16  # Those that pass a sequence which waits for blocks may hold the pool divided by this.


@dataclass(frozen=True)
class SchedulerConfig:
    cache: CacheSize
    max_seqs: int  # In one step.
    prefix_caching: bool = True
    plain_context: float = math.inf  # Beyond it, chunks shrink so that a step takes no longer.
    max_adapters: float = math.inf  # Different ones in one step.
    max_lookahead: float = math.inf  # Embeddings that may be asked for by sequences in the queue.
    vocab_size: float = math.inf  # No token from this one on can be sampled, so none is drafted.
    async_scheduling: bool = False  # Whether a step is scheduled while the one before still runs.

    @property
    def max_batched_tokens(self) -> int:
        return self.cache.step_tokens

    @property
    def num_places(self) -> int:
        """The most sequences that run at once, however short they are."""
        return min(self.max_seqs, self.cache.max_stateful_sequences) if self.cache.total_states else self.max_seqs


class Scheduler:
    """Decides who runs in each step, and in which blocks. The pool must fit any one sequence.

    It is first come, first served, with six exceptions, none of which can starve anybody:

    - Tenants take turns to start, and share half of each step's prefill.
    - A much shorter prompt shares each step with a long one, and may pass one that waits for blocks.
    - Every request's first sequence comes before any request's second, and so on by rank.
    - A sequence that waits for its encoder is never in another's way. It takes no place in the batch, and gives up
      its blocks to any sequence that could use them at once. It then waits in the queue until its embeddings have
      come, and keeps them.
    - While a sequence waits for an adapter slot, those of the base pass it.
    - A sequence waits for a snapshot of recurrent state that a running one is about to take, if that saves it much.

    A running sequence holds all the cache that its known tokens need, which also bounds the embeddings on their way.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.cache = CacheManager(config.cache, config.prefix_caching)
        self.drafts = DraftPlanner(self.cache, config.cache, config.vocab_size)
        self.running: list[Sequence] = []  # Both in order of arrival.
        self.waiting: list[Sequence] = []
        self.num_preemptions = 0
        self.lookahead = EncoderLookahead(self.cache, config.max_lookahead, config.max_batched_tokens)
        self._turns = TenantTurns()
        self._encoder_requests: list[EncoderRequest] = []
        self._by_request: dict[Hashable, list[Sequence]] = {}  # Each in order of arrival, which is their rank.

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._by_request.get(sequence.request_key, ())

    def add(self, sequence: Sequence) -> None:
        if self.config.cache.two_way_media:
            sequence.keep_whole(sequence.encoder_inputs.runs())
        bisect.insort(self.waiting, sequence, key=_ARRIVAL)
        self._turns.add(sequence)
        siblings = self._by_request.setdefault(sequence.request_key, [])
        bisect.insort(siblings, sequence, key=_ARRIVAL)
        _rank(siblings)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, whether it finished, failed, was cancelled or is being preempted."""
        self._turns.remove(sequence)
        if sequence.block_tables:
            self.running.remove(sequence)
            self.cache.release(sequence)
        else:
            self.waiting.remove(sequence)
        siblings = self._by_request[sequence.request_key]
        siblings.remove(sequence)
        _rank(siblings)
        if not siblings:
            del self._by_request[sequence.request_key]

    def schedule(self) -> SchedulerOutput:
        """The next step: the decoding sequences, then prefills, and drafts in the room that is left."""
        for sequence in list(self.running):
            self._grow(sequence)
        config = self.config
        step = StepBuilder(config.max_batched_tokens, config.max_seqs, config.plain_context, config.max_adapters)
        for sequence in self.running:
            if sequence.is_decoding and step.adapters.claim(sequence):
                step.offer(sequence)
        if self._turns.num_tenants > 1:
            self._share_among_tenants(step)
        self._prefill(step, self._ready_prefills(step))
        num_tokens = step.finish()
        defers = config.async_scheduling and not self.drafts.are_worth_waiting_for(num_tokens)
        drafts = {} if defers else self.drafts.plan(num_tokens)
        chunks = [sequence.chunk(count, drafts.get(sequence, [])) for sequence, count in num_tokens.items()]
        return SchedulerOutput(chunks, self.cache.pool.take_copies(), defers)

    def update(self, sequence: Sequence, chunk: SequenceChunk) -> None:
        """Records that the chunk was computed. The sequence must have its new tokens by now, or a pending one."""
        if sequence.speculation and chunk.needs_logits:
            sequence.speculation.learn(sequence.token_ids[chunk.end - chunk.num_draft_tokens :], chunk.num_draft_tokens)
        self.cache.advance(sequence, chunk)

    def take_encoder_requests(self) -> list[EncoderRequest]:
        """Those of the sequences that were admitted since the last call, and then of some that are in the queue."""
        requests, self._encoder_requests = self._encoder_requests, []
        return requests + self.lookahead.requests(self._turns.in_turns(self.waiting), self.running)

    def preempt(self, sequence: Sequence) -> None:
        """Sends it back to the queue. It recomputes whatever the prefix cache has lost by the time it starts again."""
        self.remove(sequence)
        self.add(sequence)
        sequence.num_preemptions += 1
        self.num_preemptions += 1

    def _grow(self, sequence: Sequence) -> None:
        """Finds blocks for its newest tokens. If none is free, it preempts a sequence."""
        while sequence.block_tables and not self.cache.grow(sequence):
            self.preempt(max(self.running, key=self._dispensability))

    def _dispensability(self, sequence: Sequence) -> tuple[int, ...]:
        """The first to be preempted is stalled, or else of the best served tenant, high in rank, or young."""
        return not sequence.num_ready_tokens, *self._turns.standing(sequence.tenant), sequence.rank, sequence.arrival

    def _ready_prefills(self, step: StepBuilder) -> list[Sequence]:
        ready = (each for each in self.running if not each.is_decoding and each.num_ready_tokens)
        return list(filter(step.adapters.claim, ready))

    def _share_among_tenants(self, step: StepBuilder) -> None:
        """Divides half of the step among each tenant's oldest prefill, and the waiting of tenants that have none."""
        oldest: dict[Hashable, Sequence] = {}
        for sequence in self._ready_prefills(step):
            oldest.setdefault(sequence.tenant, sequence)
        if not oldest:
            return
        num_shares = len({each.tenant for each in self.waiting}.union(oldest))
        with step.holding_back_half():
            share = max(1, step.tokens_left // num_shares)
            for sequence in oldest.values():
                step.offer(sequence, most_tokens=share)
            self._admit(step, math.inf, served=oldest)

    def _prefill(self, step: StepBuilder, prefills: list[Sequence], max_uncomputed: float = math.inf) -> None:
        """Offers the running `prefills`, and then waiting sequences with at most that many tokens to compute.

        If the oldest would fill the step, those of up to half its length go first, with up to half of the step.
        """
        if prefills and (oldest := prefills[0]).num_uncomputed_tokens > step.tokens_left:
            step.offer(oldest, most_tokens=1)  # That keeps its place.
            half = oldest.num_uncomputed_tokens / 2
            with step.holding_back_half():
                self._prefill(step, [each for each in prefills if each.num_uncomputed_tokens <= half], half)
        for sequence in prefills:
            step.offer(sequence)
        self._admit(step, max_uncomputed)

    def _admit(self, step: StepBuilder, max_uncomputed: float, served: Iterable[Hashable] = ()) -> None:
        """Starts waiting sequences, while the step has room and their whole prompts fit. It skips `served` tenants."""
        encoder_is_behind = False  # Then later sequences that need it keep their place in the queue.
        spare_blocks = math.inf  # For those that pass a sequence which does not fit.
        for sequence in self._candidates(step, set(served)):
            if spare_blocks <= 0:
                return
            if sequence.num_preemptions and sequence.encoder_inputs.num_awaited:
                encoder_is_behind = True
                continue
            if not step.adapters.lets_start(sequence):
                continue
            if not encoder_is_behind:  # Even if it cannot start yet, or those that pass it could keep it out.
                step.adapters.claim(sequence)
            if (num_blocks := self.cache.blocks_for(sequence)) > spare_blocks:
                continue
            claim = self.cache.claim(sequence)
            needs_encoder = sequence.encoder_inputs.first_absent(claim.num_cached_tokens) is not None
            num_uncomputed = len(sequence.token_ids) - claim.num_cached_tokens
            if num_uncomputed > max_uncomputed or (needs_encoder and encoder_is_behind):
                continue
            if sequence.encoder_inputs.awaits_before(claim.num_cached_tokens):
                continue  # Its hit has grown since it asked ahead. None may arrive after its first token.
            if self.cache.is_early(claim, self.running):
                continue
            if not (fits := self.cache.fits(claim)) and self.cache.is_kept_out_by(claim, self._stalled()):
                encoder_is_behind = True
                if needs_encoder:
                    continue
                fits = self._preempt_stalled(claim)
            if not fits:
                spare_blocks = min(spare_blocks, self._spare_blocks_behind(claim))
                continue
            spare_blocks -= num_blocks
            self._start(claim)
            step.adapters.claim(sequence)
            step.offer(sequence)

    def _candidates(self, step: StepBuilder, done: set[Hashable]) -> Iterator[Sequence]:
        """The waiting sequences in their turns, each tenant's by rank. A tenant is `done` once one has no room."""
        for sequence in self._turns.in_turns(sorted(self.waiting, key=_RANK)):
            if sequence.tenant not in done and step.lets_start(sequence):
                yield sequence
                continue
            done.add(sequence.tenant)
            if len(done) == self._turns.num_tenants:
                return

    def _stalled(self) -> list[Sequence]:
        """Those that wait for their encoder."""
        return [each for each in self.running if not each.num_ready_tokens]

    def _preempt_stalled(self, claim: Claim) -> bool:
        """Frees blocks until the claim fits, and says whether it does. The stalled may have shared theirs."""
        stalled = self._stalled()
        while stalled and not self.cache.fits(claim):
            self.preempt(stalled.pop())
        return self.cache.fits(claim)

    def _spare_blocks_behind(self, blocked: Claim) -> int:
        """The blocks that later sequences may still take. `blocked` then fits once the earlier ones have ended.

        Those of other tenants all count as later, since their age does not say whose turn came first.
        """
        if self.cache.states_short(blocked):
            return 0
        total = self.config.cache.total_blocks
        first = blocked.sequence
        held = self.cache.blocks_held(
            each for each in self.running if each.arrival > first.arrival or each.tenant != first.tenant
        )
        return min(total // _PASSING_SHARE, total - self.cache.blocks_for(first)) - held

    def _start(self, claim: Claim) -> None:
        sequence = claim.sequence
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_ARRIVAL)
        self.cache.start(claim)
        self._turns.start(sequence)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        sequence.may_ask_ahead = False
        ranges = sequence.encoder_inputs.request(sequence.num_computed_tokens)
        if sequence.encoder_inputs.num_awaited:  # Even with no new range, which tells of its start.
            self._encoder_requests.append(EncoderRequest(sequence.id, ranges))


def _rank(siblings: list[Sequence]) -> None:
    for rank, sequence in enumerate(siblings):
        sequence.rank = rank
        sequence.has_siblings = len(siblings) > 1
