"""Finds where a run of tokens or bytes occurs in a long text."""

import bisect
import operator
import random
from collections.abc import Sequence

import numpy as np

# A key is 64 bits: a gram's hash, above the position at which it ends.
_END_MASK = (1 << 24) - 1
_HASH_MASK = (1 << 64) - 1 - _END_MASK


class GramIndex:
    """The places of every `size` symbols in a row. It takes 8 bytes a symbol, and never changes.

    A look-up is one binary search, however often the gram occurs. It goes by a hash, so very rarely it is wrong.
    """

    def __init__(self, symbols: np.ndarray, size: int) -> None:
        self.size = size
        generator = random.Random(size)
        self._weights = [generator.getrandbits(64) for _ in range(size)]
        ends = np.arange(size, len(symbols) + 1, dtype=np.uint64)
        hashes = np.zeros_like(ends)
        for offset, weight in enumerate(self._weights):
            hashes += np.multiply(symbols[offset : offset + len(ends)], weight, dtype=np.uint64)
        self._keys = np.sort(hashes & _HASH_MASK | ends).data

    def around(self, symbols: Sequence[int], position: int) -> list[int]:
        """Where the gram that ends `symbols` ends in the text: first after `position`, and then last up to it."""
        if len(symbols) < self.size:
            return []
        hashed = sum(map(operator.mul, symbols[-self.size :], self._weights)) & _HASH_MASK
        split = bisect.bisect_right(self._keys, hashed | position)
        nearest = self._keys[max(0, split - 1) : split + 1]
        return [key & _END_MASK for key in reversed(nearest) if key & _HASH_MASK == hashed]
