"""Which of a prompt's media embeddings have been requested from the encoder, and which have arrived."""

import bisect
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class EncoderInput:
    """One media item, as it stands in a sequence."""

    key: bytes  # Equal only for items with equal embeddings.
    token_indices: Sequence[int]  # Of each embedding, ascending. Marker tokens may lie between them.

    def embeddings_within(self, start: int, end: int) -> range:
        """Those that stand at the token indices [start, end)."""
        return range(bisect.bisect_left(self.token_indices, start), bisect.bisect_left(self.token_indices, end))


class EmbeddingRange(NamedTuple):
    """The embeddings [start, end) of a sequence's nth media item."""

    item: int
    start: int
    end: int


class EncoderInputTracker:
    """The state of one sequence's embeddings: each is unrequested, awaited or present."""

    def __init__(self, items: Sequence[EncoderInput], num_prompt_tokens: int) -> None:
        self.items = items  # In the order of their tokens.
        self._is_media = bytearray(num_prompt_tokens if items else 0)  # These masks are by token index.
        for item in items:
            for index in item.token_indices:
                self._is_media[index] = 1
        self.reset()

    def reset(self) -> None:
        """Makes all unrequested, so that a recompute asks for them again."""
        self._unrequested = self._is_media.copy()
        self._absent = self._is_media.copy()
        self.num_awaited = 0
        self.has_any = False

    def items_within(self, start: int, end: int) -> Sequence[EncoderInput]:
        """The items that begin before the token index `end`, and end at `start` or later."""
        first = bisect.bisect_left(self.items, start, key=lambda item: item.token_indices[-1])
        return self.items[first : bisect.bisect_left(self.items, end, first, key=lambda item: item.token_indices[0])]

    def runs(self) -> list[range]:
        """The token indices of each unbroken run of embeddings."""
        return [range(*match.span()) for match in re.finditer(b"\1+", self._is_media)]

    def first_absent(self, start: int) -> int | None:
        """The first token index, from `start` on, whose embedding is not present."""
        index = self._absent.find(1, start)
        return None if index < 0 else index

    def request(self, start: int) -> list[EmbeddingRange]:
        """The unrequested embeddings from the token index `start` on. They now count as awaited."""
        ranges = []
        for number, item in enumerate(self.items):
            # Every request runs to the item's end, so what is left is one range.
            later = item.embeddings_within(start, len(self._is_media))
            wanted = [each for each in later if self._unrequested[item.token_indices[each]]]
            for each in wanted:
                self._unrequested[item.token_indices[each]] = 0
            if wanted:
                self.num_awaited += len(wanted)
                ranges.append(EmbeddingRange(number, wanted[0], wanted[-1] + 1))
        return ranges

    def receive(self, token_indices: Iterable[int]) -> None:
        """Marks embeddings as present. Any that were not requested must run on to the end of their item."""
        for index in token_indices:
            self.num_awaited -= not self._unrequested[index]
            self._unrequested[index] = self._absent[index] = 0
        self.has_any = True
