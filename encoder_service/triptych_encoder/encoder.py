"""The path from an item to its embeddings: cutting it into tiles, unless the caches know them, and encoding those."""

import itertools
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache
from torch import Tensor

from triptych_common.media import Size
from triptych_encoder.batcher import Order, TileBatcher, TileKey
from triptych_encoder.digests import tile_digest
from triptych_encoder.items import Cut, Item
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.towers import Tower
from triptych_encoder.towers.base import Source

_LEAST_DIGESTS = 1 << 15  # Each takes about 300 bytes.
_CACHE_BYTES_PER_DIGEST = 32 << 10  # Few tiles' embeddings are smaller.
_EMBEDDINGS_PER_GROUP = 8192  # A long recording or video is cut this much at a time.


@dataclass
class RangeCost:
    """The work that one range of embeddings took."""

    cached: bool = True
    tiles: int = 0
    reused_tiles: int = 0  # Those that were cached, on their way, or equal to an earlier one.
    preprocess_s: float = 0.0
    tower_s: float = 0.0


class _Place(NamedTuple):
    """Where a tile is cut from."""

    item: bytes  # Its `key`.
    size: Size
    number: int


class Encoder:
    """Turns items into embeddings.

    It is called on the event loop. Items are cut on a lane's threads, and the batcher runs the tower.
    """

    def __init__(self, fingerprint: str, tower: Tower, batcher: TileBatcher, metrics: EncoderMetrics) -> None:
        self._fingerprint = fingerprint
        self._tower = tower
        self._batcher = batcher
        self._metrics = metrics
        # With these, a known file finds its embeddings without being sent, decoded or cut.
        num_digests = _LEAST_DIGESTS + int(batcher.cache.maxsize) // _CACHE_BYTES_PER_DIGEST
        self._digests: LRUCache[_Place, bytes] = LRUCache(num_digests)

    async def embeddings(
        self, item: Item, size: Size, start: int, end: int, cost: RangeCost
    ) -> AsyncGenerator[Tensor, None]:
        """Yields the embeddings [start, end) of the item at `size`, tile by tile, and adds their work to `cost`.

        Closing the generator drops the tiles that no other caller waits for.
        """
        started = time.perf_counter()
        spans = self._tiles_in_range(size, start, end)
        for numbers in _in_groups(spans):
            with self._batcher.order(item.opening.file.tenant, item.opening.file.is_transient) as order:
                keys = self._join_known(item, size, numbers, order)
                if missing := [number for number in numbers if number not in keys]:
                    keys |= await self._cut_and_queue(item, size, missing, order, cost)
                self._count(len(numbers), order, cost)
                tower_s: dict[TileKey, float] = {}  # Equal tiles count once.
                for number in numbers:
                    embeddings, tower_s[keys[number]] = await order.result(keys[number])
                    first = spans[number].start
                    yield embeddings[max(start - first, 0) : end - first]
                # A tile that another caller asked for may have been running before this range began.
                cost.tower_s = min(cost.tower_s + sum(tower_s.values()), time.perf_counter() - started)
        item.rest()

    def _tiles_in_range(self, size: Size, start: int, end: int) -> dict[int, range]:
        """The tiles that overlap [start, end), by number, each with the span of the item's embeddings that it gives."""
        bounds = itertools.pairwise(itertools.accumulate(self._tower.embeddings_per_tile(size), initial=0))
        return {
            number: range(tile_start, tile_end)
            for number, (tile_start, tile_end) in enumerate(bounds)
            if tile_start < end and tile_end > start
        }

    def _join_known(self, item: Item, size: Size, numbers: list[int], order: Order) -> dict[int, TileKey]:
        """Adds to the order the tiles that need no cutting: those cut before, and still cached or on their way."""
        digests = {number: self._digests.get(_Place(item.key, size, number)) for number in numbers}
        keys = {number: self._key(item, digest) for number, digest in digests.items() if digest}
        return {number: key for number, key in keys.items() if self._batcher.join(order, key)}

    def _key(self, item: Item, digest: bytes) -> TileKey:
        return TileKey(self._fingerprint, item.opening.adapter, digest)

    def _count(self, num_tiles: int, order: Order, cost: RangeCost) -> None:
        num_reused = num_tiles - order.num_queued
        cost.tiles += num_tiles
        cost.reused_tiles += num_reused
        cost.cached &= not order.jobs
        self._metrics.queries.inc(num_tiles)
        self._metrics.hits.inc(num_reused)

    async def _cut_and_queue(
        self, item: Item, size: Size, numbers: list[int], order: Order, cost: RangeCost
    ) -> dict[int, TileKey]:
        """Cuts the tiles and hands them to the batcher, which may know their content from elsewhere."""

        def cut(source: Source) -> Cut:
            tiles = self._tower.cut(source, size, numbers)
            return Cut(tiles, [tile_digest(tile, item.opening.file.salt) for tile in tiles])

        cutting = await item.cutting(size)
        async with cutting.lane.cutting.of(order.tenant):
            await self._batcher.wait_for_room(order.tenant)
            started = time.perf_counter()
            tiles, digests = await cutting.run(cut)
            keys = {}
            for number, digest in zip(numbers, digests, strict=True):
                self._digests[_Place(item.key, size, number)] = digest
                keys[number] = self._key(item, digest)
            self._batcher.add(order, zip(keys.values(), tiles, strict=True))
            cut_s = time.perf_counter() - started
            self._metrics.stages["cut"].observe(cut_s)
            cost.preprocess_s += cut_s
            return keys


def _in_groups(spans: Mapping[int, range]) -> Iterator[list[int]]:
    """Splits consecutive tiles into groups of about _EMBEDDINGS_PER_GROUP embeddings."""
    first = next(iter(spans.values())).start
    for _, group in itertools.groupby(spans, lambda number: (spans[number].start - first) // _EMBEDDINGS_PER_GROUP):
        yield list(group)
