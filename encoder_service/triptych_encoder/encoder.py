"""The path from a media file to its embeddings: decoding, cutting into tiles, and the caches in between."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

from cachetools import LRUCache
from torch import Tensor

from triptych_common.media import Description, Modality, Size
from triptych_common.settings import EncoderSettings
from triptych_encoder.batcher import Order, TileBatcher, TileKey
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.sources import FileSource, decode
from triptych_encoder.towers import Tile, Tower

Result = TypeVar("Result")

_LANE_THREADS = 2  # This is what bounds the memory of files being decoded.
_PICTURE_CACHE_BYTES = 256 << 20
_DESCRIPTION_CACHE_BYTES = 16 << 20
_DESCRIPTION_ENTRY_BYTES = 256  # Without its loudness.
_UNKNOWN = Description(Size())
_EMBEDDINGS_PER_GROUP = 8192  # A long recording or video is cut this much at a time.


class MediaFile(Protocol):
    """A caller's file, known by its hash. Its content is fetched only if no cache can answer."""

    modality: Modality
    key: bytes  # In every cache. It is equal only for equal content under equal cache salts.

    async def read(self) -> bytes:
        """Returns the content. The first call fetches it from the caller, and checks it against the hash."""


@dataclass
class RangeCost:
    """The work that one range of embeddings took."""

    cached: bool = True
    preprocess_s: float = 0.0
    tower_s: float = 0.0


@dataclass
class Item:
    """A file that a caller has open."""

    file: MediaFile
    description: Description = _UNKNOWN
    source: FileSource | None = None  # Of audio or video, which keeps its place from one cut to the next.
    wanted: bool = True  # Decoding threads stop when this turns false.


class _Lane:
    """The threads that decode and cut one modality, so that an image never waits for an hour of video."""

    def __init__(self, modality: Modality) -> None:
        self.cutting = asyncio.Semaphore(_LANE_THREADS)
        self._threads = ThreadPoolExecutor(_LANE_THREADS, modality)

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


class Encoder:
    """Turns media files into embeddings. A caller opens a file, and then asks for ranges of its embeddings.

    It is called on the event loop. Files are decoded and cut on a lane's threads, and the batcher runs the tower.
    """

    def __init__(
        self, fingerprint: str, tower: Tower, batcher: TileBatcher, limits: EncoderSettings, metrics: EncoderMetrics
    ) -> None:
        self._fingerprint = fingerprint
        self._tower = tower
        self._batcher = batcher
        self._limits = limits
        self._metrics = metrics
        self._lanes = {modality: _Lane(modality) for modality in Modality}
        self._descriptions: LRUCache[tuple[Modality, bytes], Description] = LRUCache(
            _DESCRIPTION_CACHE_BYTES, _description_bytes
        )
        # Images that `open` decoded, kept so that cutting them does not decode them again.
        self._pictures: LRUCache[bytes, FileSource] = LRUCache(_PICTURE_CACHE_BYTES, _picture_bytes)

    @contextlib.asynccontextmanager
    async def open(self, file: MediaFile) -> AsyncIterator[Item]:
        """Opens a file for the length of the block, which starts once it is known to decode. Leaving stops decoding."""
        item = Item(file, self._descriptions.get((file.modality, file.key)) or _UNKNOWN)
        try:
            if item.description is _UNKNOWN:
                await self._describe(item)
            yield item
        finally:
            item.wanted = False
            _drop_source(item)

    async def embeddings(
        self, item: Item, size: Size, start: int, end: int, cost: RangeCost
    ) -> AsyncGenerator[Tensor, None]:
        """Yields the embeddings [start, end) of the item at `size`, tile by tile, and adds their work to `cost`.

        Closing the generator drops the tiles that no other caller waits for.
        """
        started = time.perf_counter()
        spans = self._tiles_in_range(item, size, start, end)
        for group in _in_groups(spans):
            with self._batcher.order() as order:
                missing = [key for key in group if not self._batcher.join(order, key)]
                self._metrics.queries.inc(len(group))
                self._metrics.hits.inc(len(group) - len(missing))
                if missing:
                    cost.preprocess_s += await self._cut_and_queue(item, order, missing)
                cost.cached &= not order.jobs
                for key in group:
                    embeddings, tower_s = await order.result(key)
                    # A tile that another caller asked for may have been running before this range began.
                    cost.tower_s = min(cost.tower_s + tower_s, time.perf_counter() - started)
                    first = spans[key].start
                    yield embeddings[max(start - first, 0) : end - first]
        if item.file.modality == Modality.VIDEO:  # Its decoder holds many frames.
            _drop_source(item)

    def _tiles_in_range(self, item: Item, size: Size, start: int, end: int) -> dict[TileKey, range]:
        """The tiles that overlap [start, end), each with the span of the item's embeddings that it gives."""
        bounds = itertools.pairwise(itertools.accumulate(self._tower.embeddings_per_tile(size), initial=0))
        return {
            TileKey(self._fingerprint, item.file.key, size, number): range(tile_start, tile_end)
            for number, (tile_start, tile_end) in enumerate(bounds)
            if tile_start < end and tile_end > start
        }

    async def _describe(self, item: Item) -> None:
        """Decodes the whole file to fill in `item.description`, and caches what it found."""
        file = item.file
        data = await file.read()
        with self._metrics.stages["decode"].time():
            item.description, source = await self._lanes[file.modality].run(lambda: self._decode(item, data))
        if _description_bytes(item.description) <= self._descriptions.maxsize:
            self._descriptions[file.modality, file.key] = item.description
        if file.modality == Modality.IMAGE and _picture_bytes(source) <= self._pictures.maxsize:
            self._pictures[file.key] = source

    async def _cut_and_queue(self, item: Item, order: Order, keys: list[TileKey]) -> float:
        """Cuts the tiles and hands them to the batcher. Returns the seconds spent cutting."""
        file = item.file
        lane = self._lanes[file.modality]
        if file.modality != Modality.IMAGE and item.source is None:
            item.source = FileSource(item.description, await file.read())
        if item.source is None and self._pictures.get(file.key) is None:
            await file.read()  # Before it takes a turn in the lane, since a caller may be slow to send.
        async with lane.cutting:
            await self._batcher.wait_for_room()
            started = time.perf_counter()
            source = item.source or self._pictures.get(file.key)
            data = b"" if source else await file.read()

            def cut() -> list[Tile]:
                numbers = [key.number for key in keys]
                return self._tower.cut(source or self._decode(item, data)[1], keys[0].size, numbers)

            self._batcher.add(order, dict(zip(keys, await lane.run(cut), strict=True)))
            cut_s = time.perf_counter() - started
            self._metrics.stages["cut"].observe(cut_s)
            return cut_s

    def _decode(self, item: Item, data: bytes) -> tuple[Description, FileSource]:
        return decode(item.file.modality, data, self._limits, lambda: item.wanted)


def _description_bytes(description: Description) -> int:
    return _DESCRIPTION_ENTRY_BYTES + len(description.loudness)


def _picture_bytes(source: FileSource) -> int:
    return 4 * source.original.width * source.original.height  # Pillow pads RGB to four bytes.


def _drop_source(item: Item) -> None:
    """Closes the item's decoder on another thread, since closing waits for any read in progress."""
    if item.source:
        asyncio.get_running_loop().run_in_executor(None, item.source.close)
        item.source = None


def _in_groups(spans: Mapping[TileKey, range]) -> Iterator[list[TileKey]]:
    """Splits consecutive tiles into groups of about _EMBEDDINGS_PER_GROUP embeddings."""
    first = next(iter(spans.values())).start
    for _, group in itertools.groupby(spans, lambda key: (spans[key].start - first) // _EMBEDDINGS_PER_GROUP):
        yield list(group)
