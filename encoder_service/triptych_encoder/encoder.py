"""The path from a media file to its embeddings: decoding, cutting into tiles, and the caches in between."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from cachetools import LRUCache
from torch import Tensor

from triptych_common.media import Color, Description, Modality, Size
from triptych_common.settings import EncoderSettings
from triptych_encoder.batcher import Order, TileBatcher, TileKey
from triptych_encoder.decoding.footprints import read_footprint
from triptych_encoder.decoding.images import RGB_BYTES, Header
from triptych_encoder.decoding.sources import FileSource, Picture, decode
from triptych_encoder.digests import tile_digest
from triptych_encoder.lanes import Lane, Lanes
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.pausing import PausingSource
from triptych_encoder.towers import Tile, Tower
from triptych_encoder.towers.base import Source

_PICTURE_CACHE_BYTES = 256 << 20
_DESCRIPTION_CACHE_BYTES = 16 << 20
_DESCRIPTION_ENTRY_BYTES = 256  # Without its loudness.
_LEAST_DIGESTS = 1 << 15  # Each takes about 300 bytes.
_CACHE_BYTES_PER_DIGEST = 32 << 10  # Few tiles' embeddings are smaller.
_EMBEDDINGS_PER_GROUP = 8192  # A long recording or video is cut this much at a time.


class MediaFile(Protocol):
    """A caller's file, known by its hash. Its content is fetched only if no cache can answer."""

    modality: Modality
    salt: bytes  # Callers share nothing in any cache unless theirs are equal.
    key: bytes  # It is equal only for equal content under equal salts.

    async def read(self) -> bytes:
        """Returns the content. The first call fetches it from the caller, and checks it against the hash."""


@dataclass
class RangeCost:
    """The work that one range of embeddings took."""

    cached: bool = True
    tiles: int = 0
    reused_tiles: int = 0  # Those that were cached, on their way, or equal to an earlier one.
    preprocess_s: float = 0.0
    tower_s: float = 0.0


@dataclass
class Item:
    """A file that a caller has open."""

    file: MediaFile
    wanted_background: Color
    adapter: str  # The `tower_fingerprint` of the one to encode it with. Its pixels do not depend on that.
    description: Description | None = None  # Once the whole file is known to decode.
    header: Header | None = None  # Once it has been read.
    source: FileSource | None = None  # Of audio or video, which keeps its place from one cut to the next.

    @property
    def background(self) -> Color:
        """Once it is described: the wanted background, unless that makes no difference to this file."""
        own = self.description.own_background if isinstance(self.description, Picture) else b""
        return self.wanted_background if own and own != self.wanted_background else b""

    @property
    def key(self) -> bytes:
        """Once it is described: its name in the caches of pictures and digests."""
        return self.file.key + self.background


class _Place(NamedTuple):
    """Where a tile is cut from."""

    item: bytes  # Its `key`.
    size: Size
    number: int


class _Cut(NamedTuple):
    tiles: list[Tile]
    digests: list[bytes]  # Of each.


class Encoder:
    """Turns media files into embeddings. A caller opens a file, has it described, and asks for ranges of embeddings.

    It is called on the event loop. Files are decoded and cut on a lane's threads, and the batcher runs the tower.
    """

    def __init__(
        self,
        fingerprint: str,
        tower: Tower,
        batcher: TileBatcher,
        limits: EncoderSettings,
        metrics: EncoderMetrics,
        pairs_frames: bool = False,
    ) -> None:
        self._fingerprint = fingerprint
        self._tower = tower
        self._batcher = batcher
        self.limits = limits
        self._pairs_frames = pairs_frames
        self._metrics = metrics
        self._lanes = Lanes()
        self._descriptions: LRUCache[tuple[Modality, bytes], Description] = LRUCache(
            _DESCRIPTION_CACHE_BYTES, _description_bytes
        )
        # Images that `describe` decoded, kept so that cutting them does not decode them again.
        self._pictures: LRUCache[bytes, FileSource] = LRUCache(_PICTURE_CACHE_BYTES, _picture_bytes)
        # With these, a known file finds its embeddings without being sent, decoded or cut.
        num_digests = _LEAST_DIGESTS + limits.embedding_cache_memory // _CACHE_BYTES_PER_DIGEST
        self._digests: LRUCache[_Place, bytes] = LRUCache(num_digests)

    @contextlib.contextmanager
    def open(self, file: MediaFile, background: Color, adapter: str) -> Iterator[Item]:
        """Opens a file for the length of the block. The item has its description already if that was cached."""
        item = Item(file, background, adapter, self._descriptions.get((file.modality, file.key)))
        try:
            yield item
        finally:
            _drop_source(item)

    async def count_pixels(self, item: Item) -> int:
        """The pixels of an image, without decoding it."""
        if item.description:
            return item.description.size.width * item.description.size.height
        return (await self._read_header(item)).pixels

    async def describe(self, item: Item) -> Description:
        """Decodes the whole file, unless that has been done before, and caches what it found."""
        if item.description:
            return item.description
        file = item.file
        data = await file.read()

        def describe(wanted: Callable[[], bool]) -> tuple[Description, FileSource | None]:
            description, source = self._decode(item, data, wanted)
            is_kept = file.modality == Modality.IMAGE and _picture_bytes(source) <= self._pictures.maxsize
            return description, source if is_kept else None  # A large picture goes while its memory still counts.

        with self._metrics.stages["decode"].time():
            size_bytes = (await self._read_header(item)).decoding_bytes
            item.description, picture = await self._lanes.of(file.modality, size_bytes).run(size_bytes, describe)
        if _description_bytes(item.description) <= self._descriptions.maxsize:
            self._descriptions[file.modality, file.key] = item.description
        if picture:
            self._pictures[item.key] = picture
        return item.description

    async def embeddings(
        self, item: Item, size: Size, start: int, end: int, cost: RangeCost
    ) -> AsyncGenerator[Tensor, None]:
        """Yields the embeddings [start, end) of the item at `size`, tile by tile, and adds their work to `cost`.

        Closing the generator drops the tiles that no other caller waits for.
        """
        started = time.perf_counter()
        spans = self._tiles_in_range(size, start, end)
        for numbers in _in_groups(spans):
            with self._batcher.order() as order:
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
        if item.file.modality == Modality.VIDEO:  # Its decoder holds many frames.
            _drop_source(item)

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
        return TileKey(self._fingerprint, item.adapter, digest)

    def _count(self, num_tiles: int, order: Order, cost: RangeCost) -> None:
        num_reused = num_tiles - order.num_queued
        cost.tiles += num_tiles
        cost.reused_tiles += num_reused
        cost.cached &= not order.jobs
        self._metrics.queries.inc(num_tiles)
        self._metrics.hits.inc(num_reused)

    def _decode(self, item: Item, data: bytes, wanted: Callable[[], bool]) -> tuple[Description, FileSource]:
        return decode(item.file.modality, data, self.limits, wanted, item.wanted_background, self._pairs_frames)

    async def _read_header(self, item: Item) -> Header:
        if item.header is None:
            modality = item.file.modality
            data = await item.file.read()
            lane = self._lanes.of(modality, len(data))
            item.header = await lane.run(len(data), lambda _: read_footprint(modality, data, self.limits))
        return item.header

    async def _cut_and_queue(
        self, item: Item, size: Size, numbers: list[int], order: Order, cost: RangeCost
    ) -> dict[int, TileKey]:
        """Cuts the tiles and hands them to the batcher, which may know their content from elsewhere."""
        # This reads the file, if it is needed, before it takes a place in the lane: a caller may be slow to send.
        lane = self._lanes.of(item.file.modality, await self._cutting_bytes(item))
        async with lane.cutting:
            await self._batcher.wait_for_room()
            started = time.perf_counter()
            tiles, digests = await self._cut(item, lane, size, numbers)
            keys = {}
            for number, digest in zip(numbers, digests, strict=True):
                self._digests[_Place(item.key, size, number)] = digest
                keys[number] = self._key(item, digest)
            self._batcher.add(order, zip(keys.values(), tiles, strict=True))
            cut_s = time.perf_counter() - started
            self._metrics.stages["cut"].observe(cut_s)
            cost.preprocess_s += cut_s
            return keys

    async def _cutting_bytes(self, item: Item) -> int:
        if item.file.modality == Modality.IMAGE and (picture := self._pictures.get(item.key)):
            return _picture_bytes(picture)
        return (await self._read_header(item)).decoding_bytes

    async def _cut(self, item: Item, lane: Lane, size: Size, numbers: list[int]) -> _Cut:
        """Cuts tiles from the decoded picture, or else from the file."""
        file = item.file

        def cut_from(source: Source) -> _Cut:
            tiles = self._tower.cut(source, size, numbers)
            return _Cut(tiles, [tile_digest(tile, file.salt) for tile in tiles])

        if file.modality == Modality.IMAGE and (picture := self._pictures.get(item.key)):
            return await lane.run(_picture_bytes(picture), lambda _: cut_from(picture))
        size_bytes = (await self._read_header(item)).decoding_bytes
        data = await file.read()
        if file.modality != Modality.IMAGE and item.source is None:
            item.source = FileSource(await self.describe(item), data)
        stream = item.source

        def cut(wanted: Callable[[], bool]) -> _Cut:
            return cut_from(PausingSource(stream, wanted) if stream else self._decode(item, data, wanted)[1])

        return await lane.run(size_bytes, cut)


def _description_bytes(description: Description) -> int:
    return _DESCRIPTION_ENTRY_BYTES + len(description.loudness)


def _picture_bytes(source: FileSource) -> int:
    return RGB_BYTES * source.original.width * source.original.height


def _drop_source(item: Item) -> None:
    """Closes the item's decoder on another thread, since closing waits for any read in progress."""
    if item.source:
        asyncio.get_running_loop().run_in_executor(None, item.source.close)
        item.source = None


def _in_groups(spans: Mapping[int, range]) -> Iterator[list[int]]:
    """Splits consecutive tiles into groups of about _EMBEDDINGS_PER_GROUP embeddings."""
    first = next(iter(spans.values())).start
    for _, group in itertools.groupby(spans, lambda number: (spans[number].start - first) // _EMBEDDINGS_PER_GROUP):
        yield list(group)
