"""Follows an answer through a text that predicts it, across the places where they differ.

It compares bytes, so it does not matter how either is cut into tokens.
"""

import math
import re
from typing import NamedTuple

import numpy as np

from triptych_llm.speculation.gram_index import GramIndex

_GRAM_BYTES = (5, 12, 32)
_NEAR_BYTES = 64  # This far ahead, a single token is looked for.
COMPARED_BYTES = 64

# The evidence for a place is in bits: what its match says for it, less what the jump to it says against it.
_PRIOR_BITS = 5.0
_BITS_PER_BYTE = 1.5
_BACKWARD_BITS = 4.0
_REPLACEMENT_BITS = 8.0
_SURE_BITS = 12.0

_WORD = re.compile(rb" ?[\w\x80-\xff]{1,32}")


class _Place(NamedTuple):
    evidence_bits: float
    num_matched: int
    position: int


class IndexedText:
    """A text in which an Alignment can search. Making it takes time in proportion to the text."""

    def __init__(self, text: bytes) -> None:
        self.text = b" " + text  # An answer's first token often brings a space.
        symbols = np.frombuffer(self.text, np.uint8)
        self.indexes = [GramIndex(symbols, size) for size in _GRAM_BYTES]


class Alignment:
    """Where one answer stands in the text. Each piece of the answer costs a few look-ups at most.

    Where the answer leaves the text, it looks for the answer's last bytes. Of the places that have them, it takes the
    one that matches furthest back and is nearest to where the answer left.
    """

    def __init__(self, indexed: IndexedText) -> None:
        self.position = 1  # Of the byte that is expected next.
        self.num_matched = 0  # How many bytes before it are the answer's last.
        self.evidence_bits = _SURE_BITS
        self._text = indexed.text
        self._indexes = indexed.indexes
        self._tail = b""  # Of the answer.
        self._anchor = 1  # The last position that was sure.
        self._num_strayed = 0  # The answer's bytes since then.

    @property
    def is_sure(self) -> bool:
        return self.evidence_bits >= _SURE_BITS

    def add(self, piece: bytes) -> None:
        """Takes the answer's next bytes."""
        if not self._tail and not self._text.startswith(piece, self.position):
            self.position = 0
        self._tail = (self._tail + piece)[-COMPARED_BYTES:]
        self._num_strayed += len(piece)
        if self.is_sure and self._text.startswith(piece, self.position):
            self.position += len(piece)
            self.num_matched += len(piece)
        else:
            places = [self._after_replacement(piece), *map(self._judge, self._find(piece))]
            self.evidence_bits, self.num_matched, self.position = max(places)
        if self.is_sure:
            self._anchor = self.position
            self._num_strayed = 0

    def _after_replacement(self, piece: bytes) -> _Place:
        """If the answer has only just left the text, it may have written one word for another."""
        word = _WORD.match(self._text, self._anchor)
        if word and self._num_strayed == len(piece) and _WORD.fullmatch(piece):
            return _Place(_REPLACEMENT_BITS, 0, word.end())
        return _Place(-math.inf, 0, self._anchor)

    def _find(self, piece: bytes) -> set[int]:
        """The positions at which the answer may stand."""
        ends = set()
        if self._text.startswith(piece, self.position):
            ends.add(self.position + len(piece))
        if (start := self._text.find(piece, self._anchor, self._anchor + _NEAR_BYTES + len(piece))) >= 0:
            ends.add(start + len(piece))
        for index in self._indexes:
            if not (found := index.around(self._tail, self._anchor)):
                break
            ends.update(found)
        return ends

    def _judge(self, end: int) -> _Place:
        num_matched = _common_suffix_size(self._text[max(0, end - COMPARED_BYTES) : end], self._tail)
        num_new = min(num_matched, self._num_strayed)
        skipped = end - num_new - self._anchor
        inserted = self._num_strayed - num_new
        jump_bits = math.log2(1 + abs(skipped)) + math.log2(1 + inserted) / 2 + _BACKWARD_BITS * (skipped < 0)
        return _Place(_PRIOR_BITS + _BITS_PER_BYTE * num_matched - jump_bits, num_matched, end)


def _common_suffix_size(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differing = int.from_bytes(first[-size:], "little") ^ int.from_bytes(second[-size:], "little")
    return size - (differing.bit_length() + 7) // 8
