"""The memory of the KV cache, and of the recurrent states."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels import PAGE, Heads, Kernels, KvCache, PagedBatch, pages_of
from triptych_llm.layers.block_layout import BlockLayout, Placement
from triptych_llm.layers.cache_spec import CacheKind, KvCacheSpec, LayerCache
from triptych_llm.layers.kv_scales import KvScales


class KvCacheMemory:
    """One allocation in the regions of a BlockLayout, which each kind of attention sees as pages of its own shape.

    A layer's cache starts in its region. It runs on to the allocation's end, since later shifts lie in later regions.
    """

    def __init__(
        self,
        kernels: Kernels,
        spec: KvCacheSpec,
        layout: BlockLayout,
        total_blocks: int,
        block_size: int,
        total_states: int,
        scales: Mapping[LayerCache, KvScales] | None = None,
    ) -> None:
        scales = scales or {}
        self._kernels = kernels
        self._layout = layout
        self._total_blocks = total_blocks
        self._block_size = block_size
        self._allocations: dict[float, KvCache] = {}
        self._states = {cache: kernels.new_state(total_states, cache.kind.heads) for cache in spec.recurrent_layers}
        self.by_layer: dict[LayerCache, Any] = dict(self._states)
        for placement in layout.placements.values():
            region_pages = total_blocks * block_size // PAGE * placement.per_region
            whole = self._as_pages(layout.num_regions * region_pages, placement.layers[0].kind.heads)
            for number, layer in enumerate(placement.layers):
                region, lane = divmod(number, placement.per_region)
                start = (placement.first_region + region) * region_pages + lane
                self.by_layer[layer] = KvCache(whole.keys[start:], whole.values[start:], *scales.get(layer, KvScales()))

    def paged_batch(self, kind: CacheKind, sequences: Sequence[tuple[int, int, Sequence[int]]]) -> PagedBatch:
        """Causal attention of that kind, for sequences given as (tokens already cached, new tokens, blocks)."""
        placement = self._layout.placements[kind]
        batch = PagedBatch.build(sequences, self._block_size * placement.packing)
        if placement.packing == placement.per_region == 1:
            return batch
        slots = self._placed(batch.slots // PAGE, placement) * PAGE + batch.slots % PAGE
        return dataclasses.replace(batch, page_table=self._placed(batch.page_table, placement), slots=slots)

    def pages(self, kind: CacheKind, blocks: Sequence[int]) -> NDArray[np.int32]:
        """The pages in which that kind of attention keeps the content of these blocks, in order."""
        placement = self._layout.placements[kind]
        return self._placed(pages_of(np.array(blocks, np.int32), self._block_size * placement.packing), placement)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies blocks all at once, so a source may also be a target."""
        indices = self._kernels.upload(torch.tensor([sources, targets]))
        for half in self._halves():
            for region in half:
                region.index_copy_(0, indices[1], region.index_select(0, indices[0]))

    def clear(self, blocks: Sequence[int], state_slots: Sequence[int]) -> None:
        """Writes zeros, before a measurement. Memory that was never written would cost nothing to read."""
        for half in self._halves():
            half[:, list(blocks)] = 0
        for state in self._states.values():
            state.conv[list(state_slots)] = state.matrices[list(state_slots)] = 0

    def _as_pages(self, num_pages: int, heads: Heads) -> KvCache:
        """The allocation, as pages of these heads. Odd sizes of head that the backend pads differently get one each."""
        page = self._kernels.new_cache(1, heads)
        padding = page.values.numel() / page.keys.numel()
        if padding not in self._allocations:
            self._allocations[padding] = self._kernels.new_cache(num_pages, heads)
        whole = self._allocations[padding]
        return KvCache(whole.keys.view(-1, *page.keys.shape[1:]), whole.values.view(-1, *page.values.shape[1:]))

    def _halves(self) -> list[Tensor]:
        """The keys and the values, each as [regions, blocks, the rest]. FP8 is seen as bytes, which torch can copy."""
        shape = self._layout.num_regions, self._total_blocks, -1
        halves = [half.view(shape) for whole in self._allocations.values() for half in (whole.keys, whole.values)]
        return [half.view(torch.uint8) if half.itemsize == 1 else half for half in halves]

    def _placed(self, pages: NDArray[np.int32], placement: Placement) -> NDArray[np.int32]:
        """Where pages really are that were numbered as if the shifts of each block lay end to end."""
        shift_pages = self._block_size // PAGE
        blocks, within = np.divmod(pages, shift_pages * placement.packing)
        shifts, offsets = np.divmod(within, shift_pages)
        cells = shifts * placement.shift_regions * self._total_blocks + blocks
        return (cells * shift_pages + offsets) * placement.per_region
