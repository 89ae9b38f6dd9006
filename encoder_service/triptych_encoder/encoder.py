"""From a media file to its rows: decoding, cutting and the caches in between."""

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
_DESCRIPTION_CACHE_BYTES, _ENTRY_BYTES = 16 << 20, 256
_UNKNOWN = Description(Size())
_ROWS_AT_ONCE = 8192  # A long recording or video is cut this much at a time.


class MediaFile(Protocol):
    modality: Modality
    sha256: bytes

    async def read(self) -> bytes:
        """Fetches the file from the caller the first time, and checks it against the hash."""


@dataclass
class RangeCost:
    cached: bool = True
    preprocess_s: float = 0.0
    tower_s: float = 0.0


@dataclass
class Item:
    """One caller's file."""

    file: MediaFile
    description: Description = _UNKNOWN
    source: FileSource | None = None  # Of audio or video, which keeps its place from one cut to the next.
    wanted: bool = True


class _Lane:
    """Threads for one kind of media, so that an image never waits for an hour of video."""

    def __init__(self, modality: Modality) -> None:
        self.cutting = asyncio.Semaphore(_LANE_THREADS)
        self._threads = ThreadPoolExecutor(_LANE_THREADS, modality)

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


class Encoder:
    def __init__(
        self, model: str, tower: Tower, batcher: TileBatcher, limits: EncoderSettings, metrics: EncoderMetrics
    ) -> None:
        self._metrics = metrics
        self._model, self._tower, self._batcher, self._limits = model, tower, batcher, limits
        self._known: LRUCache[tuple[Modality, bytes], Description] = LRUCache(
            _DESCRIPTION_CACHE_BYTES, _description_bytes
        )
        self._pictures: LRUCache[bytes, FileSource] = LRUCache(_PICTURE_CACHE_BYTES, _picture_bytes)
        self._lanes = {modality: _Lane(modality) for modality in Modality}

    @contextlib.asynccontextmanager
    async def open(self, file: MediaFile) -> AsyncIterator[Item]:
        """Enters once the file is known to decode. Leaving stops any decoding."""
        item = Item(file, self._known.get((file.modality, file.sha256)) or _UNKNOWN)
        try:
            if item.description is _UNKNOWN:
                await self._describe(item)
            yield item
        finally:
            item.wanted = False
            _drop_source(item)

    async def rows(self, item: Item, size: Size, start: int, end: int, cost: RangeCost) -> AsyncGenerator[Tensor, None]:
        """The rows [start, end), tile by tile. Closing the generator drops the work that only it waits for."""
        started = time.perf_counter()
        bounds = itertools.pairwise(itertools.accumulate(self._tower.embeddings_per_tile(size), initial=0))
        tiles = {
            TileKey(self._model, item.file.sha256, size, number): range(first, last)
            for number, (first, last) in enumerate(bounds)
            if first < end and last > start
        }
        for group in _in_groups(tiles):
            with self._batcher.order() as order:
                lacking = [key for key in group if not self._batcher.join(order, key)]
                self._metrics.queries.inc(len(group))
                self._metrics.hits.inc(len(group) - len(lacking))
                if lacking:
                    cost.preprocess_s += await self._queue(item, order, lacking)
                cost.cached &= not order.jobs
                for key in group:
                    rows, tower_s = await order.result(key)
                    # A tile that another caller asked for may have been running before this range began.
                    cost.tower_s = min(cost.tower_s + tower_s, time.perf_counter() - started)
                    yield rows[max(start - tiles[key].start, 0) : end - tiles[key].start]
        if item.file.modality == Modality.VIDEO:  # Its decoder holds many frames.
            _drop_source(item)

    async def _describe(self, item: Item) -> None:
        file, data = item.file, await item.file.read()
        with self._metrics.stages["decode"].time():
            item.description, source = await self._lanes[file.modality].run(lambda: self._decode(item, data))
        if _description_bytes(item.description) <= self._known.maxsize:
            self._known[file.modality, file.sha256] = item.description
        if file.modality == Modality.IMAGE and _picture_bytes(source) <= self._pictures.maxsize:
            self._pictures[file.sha256] = source

    async def _queue(self, item: Item, order: Order, keys: list[TileKey]) -> float:
        """Cuts the tiles and hands them to the batcher. Returns the seconds spent cutting."""
        file, lane = item.file, self._lanes[item.file.modality]
        if file.modality != Modality.IMAGE and item.source is None:
            item.source = FileSource(item.description.size, await file.read())
        if item.source is None and self._pictures.get(file.sha256) is None:
            await file.read()  # Before it takes a turn, since a caller may be slow.
        async with lane.cutting:
            await self._batcher.room()
            started, source = time.perf_counter(), item.source or self._pictures.get(file.sha256)
            data = b"" if source else await file.read()

            def cut() -> list[Tile]:
                numbers = [key.number for key in keys]
                return self._tower.cut(source or self._decode(item, data)[1], keys[0].size, numbers)

            self._batcher.add(order, dict(zip(keys, await lane.run(cut), strict=True)))
            self._metrics.stages["cut"].observe(seconds := time.perf_counter() - started)
            return seconds

    def _decode(self, item: Item, data: bytes) -> tuple[Description, FileSource]:
        return decode(item.file.modality, data, self._limits, lambda: item.wanted)


def _description_bytes(description: Description) -> int:
    return _ENTRY_BYTES + len(description.loudness)


def _picture_bytes(source: FileSource) -> int:
    return 4 * source.original.width * source.original.height  # Pillow pads RGB to four bytes.


def _drop_source(item: Item) -> None:
    if item.source:
        asyncio.get_running_loop().run_in_executor(None, item.source.close)
        item.source = None


def _in_groups(tiles: Mapping[TileKey, range]) -> Iterator[list[TileKey]]:
    first = next(iter(tiles.values())).start
    for _, group in itertools.groupby(tiles, lambda key: (tiles[key].start - first) // _ROWS_AT_ONCE):
        yield list(group)
