"""Drafts from the request's own text: what followed the last few tokens when they occurred before."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from triptych_common.settings.speculation import NgramConfig
from triptych_llm.speculation.gram_index import GramIndex
from triptych_llm.speculation.sources import NO_DRAFT, Draft

_TELLING_SIZE = 32  # A longer gram would find no better place.


class PromptGrams:
    """A prompt's n-grams, which all of its choices share. Making it takes time in proportion to the prompt."""

    def __init__(self, token_ids: Sequence[int], config: NgramConfig) -> None:
        self.num_tokens = len(token_ids)
        self.draft_size = config.num_speculative_tokens
        sizes = [config.prompt_lookup_min]
        while sizes[-1] < (longest := min(config.prompt_lookup_max, _TELLING_SIZE)):
            sizes.append(min(2 * sizes[-1], longest))
        followed = np.array(token_ids[:-1], np.uint32)
        self.indexes = [GramIndex(followed, size) for size in reversed(sizes)]


class NgramSource:
    """Copies from an earlier place in the sequence for as long as the output agrees, and then looks for another.

    It takes the longest gram that has occurred. In the prompt it takes the next place after the one that it last
    copied from, since an edit goes on there, and in the output the latest.
    """

    def __init__(self, prompt: PromptGrams, output_start: int, is_text: Callable[[int], bool]) -> None:
        """`output_start` is the index of the output's first token. A draft ends before any token that is no text."""
        self._prompt = prompt
        self._prompt_start = output_start - prompt.num_tokens
        self._is_text = is_text
        self._num_read = output_start
        self._output_ends: dict[int, int] = {}  # By a gram's hash.
        self._origin: int | None = None  # The index of the token that is expected again.
        self._last_in_prompt = 0

    def guess(self, token_ids: Sequence[int], most: int) -> Draft:
        for end in range(self._num_read, len(token_ids)):
            self._read(token_ids, end)
        self._num_read = len(token_ids)
        if self._origin is None:
            self._origin = self._find(token_ids)
        if self._origin is None:
            return NO_DRAFT
        size = min(most, self._prompt.draft_size)
        # A copy that reaches the sequence's end goes on with itself.
        following = itertools.islice(itertools.cycle(token_ids[self._origin : self._origin + size]), size)
        return Draft(list(itertools.takewhile(self._is_text, following)))

    def _read(self, token_ids: Sequence[int], end: int) -> None:
        """Takes note of the token at `end`, and of the grams that it follows."""
        for index in self._prompt.indexes:
            self._output_ends[_hash_before(token_ids, end, index.size)] = end
        if self._origin is None or token_ids[self._origin] != token_ids[end]:
            self._origin = None
            return
        self._origin += 1
        if (in_prompt := self._origin - self._prompt_start) < self._prompt.num_tokens:
            self._last_in_prompt = in_prompt

    def _find(self, token_ids: Sequence[int]) -> int | None:
        for index in self._prompt.indexes:
            if ends := index.around(token_ids, self._last_in_prompt):
                return self._prompt_start + ends[0]
            if end := self._output_ends.get(_hash_before(token_ids, len(token_ids), index.size)):
                return end
        return None


def _hash_before(token_ids: Sequence[int], end: int, size: int) -> int:
    return hash(tuple(token_ids[max(0, end - size) : end]))
