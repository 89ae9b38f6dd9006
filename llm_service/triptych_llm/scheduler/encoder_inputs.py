"""Which of a prompt's media embeddings have been requested from the encoder, and which have arrived."""

import bisect
import math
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


class EncoderRequest(NamedTuple):
    """Embeddings that a sequence needs, and that nobody has asked for yet."""

    sequence_id: int
    ranges: list[EmbeddingRange]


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
        self.num_held = 0  # Awaited or present.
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

    def has_unrequested(self, start: int) -> bool:
        """Whether there is one from the token index `start` on."""
        return self._unrequested.find(1, start) >= 0

    def awaits_before(self, end: int) -> bool:
        """Whether an embedding before the token index `end` is on its way."""
        return self.num_awaited > 0 and self._absent[:end] != self._unrequested[:end]

    def request(self, start: int, most: float = math.inf) -> list[EmbeddingRange]:
        """The unrequested embeddings from the token index `start` on. They now count as awaited.

        It stops before the item with which they would be more than `most`.
        """
        ranges = []
        for number, item in enumerate(self.items):
            first = max(start, item.token_indices[0])
            end = item.token_indices[-1] + 1
            if not (count := self._unrequested.count(1, first, end)):
                continue
            if count > most:
                break
            most -= count
            self._unrequested[first:end] = bytes(end - first)
            self.num_awaited += count
            self.num_held += count
            # Every request runs to the item's end, so what was left is one range.
            wanted = item.embeddings_within(first, end)[:count]
            ranges.append(EmbeddingRange(number, wanted.start, wanted.stop))
        return ranges

    def receive(self, token_indices: Iterable[int]) -> None:
        """Marks embeddings as present. Any that were not requested must run on to the end of their item."""
        for index in token_indices:
            self.num_awaited -= not self._unrequested[index]
            self.num_held += self._unrequested[index]
            self._unrequested[index] = self._absent[index] = 0
        self.has_any = True
