"""How much of each draft is worth a step's rows. That depends on how likely it is, and on what rows cost."""

from collections import Counter, abc
from operator import itemgetter

from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.scheduler.cache_manager import CacheManager
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.worker.protocol import DraftCosts

TYPICAL_COSTS = DraftCosts([0.9 + 0.1 * rows for rows in range(65)])
"""Those of a small CPU. They hold until the device has been measured."""

_LEAST_DRAFTING_SHARE = 0.25  # Of a step's sequences.


class DraftPlanner:
    """Adds drafts to a step that is otherwise complete, so they get only the tokens and the cache that are left.

    It takes the likeliest tokens of all drafts, as many as give the step the most tokens a second. A fuller step
    already gives more, so there a token must be likelier.
    """

    def __init__(self, cache: CacheManager, size: CacheSize, vocab_size: float) -> None:
        self.costs = TYPICAL_COSTS
        self._cache = cache
        self._max_tokens = size.step_tokens
        self._vocab_size = vocab_size
        self._recomputes = bool(size.total_states)  # A rejection undoes the whole chunk.

    def are_worth_waiting_for(self, num_tokens: abc.Mapping[Sequence, int]) -> bool:
        """Whether drafts may gain more than overlapping steps would. A draft can only follow a known token."""
        num_drafting = sum(each.speculation is not None for each in num_tokens)
        return num_drafting >= _LEAST_DRAFTING_SHARE * len(num_tokens) and sum(num_tokens.values()) < self._most_rows

    def plan(self, num_tokens: abc.Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """The drafts for a step in which each sequence computes that many tokens. The cache has room for them."""
        num_rows = sum(num_tokens.values())
        if (room := self._most_rows - num_rows) <= 0:
            return {}
        offers: list[tuple[float, Sequence]] = []
        proposals: dict[Sequence, list[int]] = {}
        for sequence in num_tokens:
            if (
                sequence.speculation
                and sequence.is_decoding
                and not (sequence.num_undone_tokens or sequence.has_pending_token)
            ):
                chances = sequence.speculation.propose(sequence.token_ids, self._vocab_size)
                offers += ((chance, sequence) for chance in chances)
                proposals[sequence] = sequence.speculation.proposal
        if not offers:
            return {}
        offers.sort(key=itemgetter(0), reverse=True)
        count = self._best_count([chance for chance, _ in offers[:room]], num_rows)
        lengths = Counter(sequence for _, sequence in offers[:count])
        return {each: proposals[each][: self._cache.lend(each, length)] for each, length in lengths.items()}

    @property
    def _most_rows(self) -> int:
        return min(self._max_tokens, len(self.costs.by_rows) - 1)

    def _best_count(self, chances: abc.Sequence[float], num_rows: int) -> int:
        """How many of these tokens, the likeliest first, to add to a step that has `num_rows` without them."""
        by_rows, surcharge = self.costs
        plain_cost = by_rows[num_rows]
        expected_tokens = float(num_rows)
        speeds = [expected_tokens / plain_cost]
        for rows, chance in enumerate(chances, num_rows + 1):
            expected_tokens += chance
            times_computed = 2 - chance if self._recomputes else 1
            speeds.append(expected_tokens / (plain_cost + times_computed * (by_rows[rows] + surcharge - plain_cost)))
        return speeds.index(max(speeds))
