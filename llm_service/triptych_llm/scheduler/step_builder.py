"""One step's budgets of tokens and places, and how requests share them."""

import bisect
import contextlib
import math
from collections.abc import Iterator
from operator import attrgetter

from triptych_llm.scheduler.adapter_slots import AdapterSlots
from triptych_llm.scheduler.sequence import Sequence

_RANK = attrgetter("rank")
_QUICK_TOKENS = 32  # A short request's steps are kept light until it has generated this many.
_LONG_PROMPT_STEPS = 4
_MOST_TOKEN_COST = 4
_LEAST_SHARE = 32  # Of a light step, heavy work gets at least the budget divided by this.


class StepBuilder:
    """Collects the tokens that each sequence computes in a step. What is offered first is served first, except that:

    - When the places are all taken, a sequence takes the place of one with a higher rank. So requests get equal
      numbers of places, however many choices each has.
    - While a short request has only just begun, the step is kept light. Long prompts then get as many tokens as the
      ordinary sequences have together, and so do the further choices of all requests.
    - A token after more than `plain_context` others counts as several, since its attention takes that much longer.
    - No chunk ends inside one of a sequence's `whole_runs`. One run a step may go beyond all the budgets.
    """

    def __init__(self, max_tokens: int, max_seqs: int, plain_context: float, max_adapters: float) -> None:
        self.tokens_left = max_tokens
        self.adapters = AdapterSlots(max_adapters)  # A sequence is offered only once it has claimed one.
        self._max_tokens = max_tokens
        self._max_seqs = max_seqs
        self._plain_context = plain_context
        self._num_tokens: dict[Sequence, int] = {}
        self._further_choices: list[Sequence] = []  # Those in the step whose rank is above zero, by rank.

    def has_room_for(self, sequence: Sequence) -> bool:
        if len(self._num_tokens) < self._max_seqs or sequence in self._num_tokens:
            return self.tokens_left > 0
        return bool(self._further_choices) and self._further_choices[-1].rank > sequence.rank

    def lets_start(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence has room. It takes another tenant's place only if that one has more of them."""
        if not self.has_room_for(sequence):
            return False
        if len(self._num_tokens) < self._max_seqs or (loser := self._further_choices[-1].tenant) == sequence.tenant:
            return True
        holders = [each.tenant for each in self._num_tokens]
        return holders.count(loser) > holders.count(sequence.tenant)

    def offer(self, sequence: Sequence, most_tokens: int | None = None) -> None:
        """Takes as many of its ready tokens as fit, beyond those that it has taken before."""
        taken = self._num_tokens.get(sequence, 0)
        wanted = sequence.num_step_tokens - taken
        if not (wanted and self.has_room_for(sequence)):
            return
        if not taken and len(self._num_tokens) == self._max_seqs:
            self.tokens_left += self._num_tokens.pop(self._further_choices.pop())
        if not taken and sequence.rank:
            bisect.insort(self._further_choices, sequence, key=_RANK)
        count = min(wanted, self.tokens_left, most_tokens or wanted)
        self._num_tokens[sequence] = taken + count
        self.tokens_left -= count

    @contextlib.contextmanager
    def holding_back_half(self) -> Iterator[None]:
        """Within the block, offers can take only half of the tokens that are left."""
        held = self.tokens_left // 2
        self.tokens_left -= held
        yield
        self.tokens_left += held

    def finish(self) -> dict[Sequence, int]:
        """How many tokens each sequence computes."""
        for sequence, count in self._num_tokens.items():
            if count > 1:
                self._cut_to(self._max_tokens, [sequence])
        long_prompts = [each for each in self._num_tokens if self._is_long_prompt(each)]
        if (long_prompts or self._further_choices) and any(map(self._is_short_and_new, self._num_tokens)):
            heavy = {*long_prompts, *self._further_choices}
            ordinary_tokens = sum(count for each, count in self._num_tokens.items() if each not in heavy)
            share = max(ordinary_tokens, self._max_tokens // _LEAST_SHARE)
            self._cut_to(share, long_prompts)
            self._cut_to(share, self._further_choices)
        self._keep_runs_whole()
        return {sequence: count for sequence, count in self._num_tokens.items() if count}

    def _keep_runs_whole(self) -> None:
        """A chunk stops before the run. If that leaves nothing, the first such chunk takes all the run instead."""
        may_overrun = True
        for sequence, count in self._num_tokens.items():
            if not (sequence.whole_runs and (run := sequence.run_around(sequence.num_computed_tokens + count))):
                continue
            count = run.start - sequence.num_computed_tokens
            if may_overrun and not count:
                count = len(run)
                may_overrun = False
            self._num_tokens[sequence] = count

    def _is_long_prompt(self, sequence: Sequence) -> bool:
        return not sequence.is_decoding and sequence.num_uncached_tokens > _LONG_PROMPT_STEPS * self._max_tokens

    def _is_short_and_new(self, sequence: Sequence) -> bool:
        is_new = sequence.num_output_tokens < _QUICK_TOKENS and not sequence.is_sequel
        return is_new and not sequence.has_siblings and sequence.num_uncached_tokens <= self._max_tokens

    def _cut_to(self, share: float, sequences: list[Sequence]) -> None:
        """Leaves the sequences `share` tokens in all, of which the first take what they had."""
        for sequence in sequences:
            cost = min(max(1, sequence.slots_for(sequence.num_computed_tokens) / self._plain_context), _MOST_TOKEN_COST)
            self._num_tokens[sequence] = min(self._num_tokens[sequence], max(0, math.ceil(share / cost)))
            share -= self._num_tokens[sequence] * cost
