"""Which layers share a block table, and where in a block each of them keeps its keys and values."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from triptych_llm.layers.cache_size import CacheSize, TableShape
from triptych_llm.layers.cache_spec import CacheKind, KvCacheSpec, LayerCache, SlidingWindow


class Placement(NamedTuple):
    """Where the layers of one kind of attention are."""

    layers: Sequence[LayerCache]
    table: int  # The number of their block table.
    first_region: int
    per_region: int  # How many of them lie side by side in a region, since their heads are narrower than it.
    packing: int  # A block holds this many shifts, each of `block_size` tokens.
    shift_regions: int  # From one shift to the next.


class BlockLayout:
    """The KV cache has equal regions, and a block is the same pages of every region.

    In most models a region is a layer. Where some layers have a window, they get a block table of their own, so that
    their blocks can be freed while the others' are kept. Any block may serve any table. So it is as large as the
    largest table needs, and a table that needs fewer regions fills it with more tokens, in shifts.
    """

    def __init__(self, spec: KvCacheSpec, frees_windows: bool = True) -> None:
        """Without `frees_windows`, or with cross-attention, there is one table, which keeps everything."""
        self._spec = spec
        self.region_width = math.lcm(*map(_width, spec.self_layers))  # Of a token's keys.
        by_window: dict[int, dict[CacheKind, list[LayerCache]]] = defaultdict(lambda: defaultdict(list))
        for cache in spec.self_layers:
            has_window = isinstance(cache.kind, SlidingWindow) and cache.kind.num_tokens < spec.max_positions
            window = cache.kind.num_tokens if has_window and frees_windows and not spec.cross_layers else 0
            by_window[window][cache.kind].append(cache)
        regions = {window: sum(map(self._regions, by_window[window].values())) for window in sorted(by_window)}
        self.num_regions = _block_regions(list(regions.values()))
        self.tables = tuple(TableShape(window or None, self.num_regions // own) for window, own in regions.items())

        self.placements: dict[CacheKind, Placement] = {}
        for table, (window, own) in enumerate(regions.items()):
            first = 0
            for kind, layers in by_window[window].items():
                per_region = self.region_width // _width(layers[0])
                self.placements[kind] = Placement(layers, table, first, per_region, self.num_regions // own, own)
                first += self._regions(layers)
        if cross := spec.cross_layers:
            self.placements[cross[0].kind] = Placement(cross, 0, 0, 1, spec.cross_packing, len(cross))

    def block_bytes(self, block_size: int, item_bytes: int) -> int:
        return 2 * self.num_regions * self.region_width * block_size * item_bytes

    def size(self, block_size: int, total_blocks: int, total_states: int, step_tokens: int) -> CacheSize:
        return CacheSize(block_size, total_blocks, step_tokens, self.tables, total_states, self._spec.two_way_media)

    def _regions(self, layers: Sequence[LayerCache]) -> int:
        return -(-len(layers) * _width(layers[0]) // self.region_width)


def _width(cache: LayerCache) -> int:
    return cache.kind.heads.kv * cache.kind.heads.dim


def _block_regions(table_regions: Sequence[int]) -> int:
    """Rather a multiple of what the first table needs, since that one may grow without bound."""
    first = table_regions[0]
    most = max(table_regions)
    return max(most, (most + first // 2) // first * first)
