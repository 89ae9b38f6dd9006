"""The memory of the KV cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych_kernels import PAGE, Kernels, KvCache, pages_of
from triptych_llm.models.base import Shape


class KvPool:
    """One allocation, layer after layer. A block is the same pages of every layer.

    Cross-attention has fewer layers, so a block holds its rows in several shifts, each in the next group of
    layers. That is why a layer's cache runs on to the end of the allocation.
    """

    def __init__(self, kernels: Kernels, shape: Shape, total_blocks: int, block_size: int) -> None:
        self._block_size, self._packing = block_size, shape.packing
        pages = total_blocks * block_size // PAGE
        whole = kernels.new_cache(shape.layers * pages, shape.heads)
        self.caches = [KvCache(whole.keys[i * pages :], whole.values[i * pages :]) for i in range(shape.layers)]
        self._shifts = np.arange(shape.packing, dtype=np.int32) * shape.cross_layers * total_blocks

    def split(self, blocks: Sequence[int], cross_len: int) -> tuple[Sequence[int], Sequence[int]]:
        """A sequence's blocks of cross-attention rows, and those of its tokens."""
        count = cross_len // (self._block_size * self._packing)
        return blocks[:count], blocks[count:]

    def cross_pages(self, blocks: Sequence[int]) -> NDArray[np.int32]:
        return pages_of((np.array(blocks, np.int32)[:, None] + self._shifts).ravel(), self._block_size)

    def clear(self, blocks: Sequence[int]) -> None:
        """Memory that was never written costs nothing to read, which would mislead a measurement."""
        pages = pages_of(np.array(blocks, np.int32), self._block_size).tolist()
        for cache in self.caches:
            cache.keys[pages] = cache.values[pages] = 0
