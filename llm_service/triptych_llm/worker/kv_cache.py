"""The memory of the KV cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych_kernels import PAGE, Kernels, KvCache, pages_of
from triptych_llm.layers.cache_spec import KvCacheSpec


class KvCacheMemory:
    """One allocation, with a region for each self-attention layer. A block is the same pages of every region.

    The nth cross-attention layer starts in the nth region. There are fewer such layers, so a block holds embeddings in
    several shifts, each in the next group of regions. That is why a layer's cache runs on to the allocation's end.
    """

    def __init__(self, kernels: Kernels, spec: KvCacheSpec, total_blocks: int, block_size: int) -> None:
        self._block_size = block_size
        pages = total_blocks * block_size // PAGE
        whole = kernels.new_cache(len(spec.self_layers) * pages, spec.heads)
        starts = range(0, len(whole.keys), pages)
        self._regions = [KvCache(whole.keys[start:], whole.values[start:]) for start in starts]
        self.by_layer = {
            layer: region
            for layers in (spec.self_layers, spec.cross_layers)
            for layer, region in zip(layers, self._regions, strict=False)
        }
        self._shifts = np.arange(spec.cross_packing, dtype=np.int32) * len(spec.cross_layers) * total_blocks

    def cross_pages(self, blocks: Sequence[int]) -> NDArray[np.int32]:
        """The pages of blocks that hold cross-attention embeddings, in the embeddings' order."""
        return pages_of((np.array(blocks, np.int32)[:, None] + self._shifts).ravel(), self._block_size)

    def clear(self, blocks: Sequence[int]) -> None:
        """Writes zeros, before a measurement. Memory that was never written would cost nothing to read."""
        pages = pages_of(np.array(blocks, np.int32), self._block_size).tolist()
        for region in self._regions:
            region.keys[pages] = region.values[pages] = 0
