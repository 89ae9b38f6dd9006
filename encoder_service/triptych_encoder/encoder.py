"""From a media file to its rows: decoding, cutting and the caches in between."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from PIL import Image
from torch import Tensor

from triptych_common.media import Size
from triptych_encoder.batcher import TileBatcher, TileKey
from triptych_encoder.images import decode_image
from triptych_encoder.lru import ByteLru
from triptych_encoder.towers import Tile, Tower

_PIXEL_THREADS = 2  # This is what bounds the memory of images being decoded.
_PICTURE_CACHE_BYTES = 256 << 20
_SIZE_CACHE_BYTES, _SIZE_ENTRY_BYTES = 16 << 20, 256


class MediaFile(Protocol):
    sha256: bytes

    async def read(self) -> bytes:
        """Fetches the file from the caller the first time, and checks it against the hash."""


@dataclass
class RangeCost:
    cached: bool = True
    preprocess_s: float = 0.0
    tower_s: float = 0.0


class Encoder:
    def __init__(self, model: str, tower: Tower, batcher: TileBatcher, max_image_pixels: int) -> None:
        self._model, self._tower, self._batcher, self._max_pixels = model, tower, batcher, max_image_pixels
        self._sizes: ByteLru[bytes, Size] = ByteLru(_SIZE_CACHE_BYTES)  # Of files known to decode.
        self._pictures: ByteLru[bytes, Image.Image] = ByteLru(_PICTURE_CACHE_BYTES)  # From `describe` to `rows`.
        self._pixel_threads = ThreadPoolExecutor(_PIXEL_THREADS, "pixels")
        self._cutting = asyncio.Semaphore(_PIXEL_THREADS)

    async def describe(self, file: MediaFile) -> Size:
        if (size := self._sizes.get(file.sha256)) is None:
            data, loop = await file.read(), asyncio.get_running_loop()
            picture = await loop.run_in_executor(self._pixel_threads, decode_image, data, self._max_pixels)
            size = Size(*picture.size)
            self._sizes.put(file.sha256, size, _SIZE_ENTRY_BYTES)
            self._pictures.put(file.sha256, picture, 4 * size.width * size.height)
        return size

    async def rows(
        self, file: MediaFile, size: Size, start: int, end: int, cost: RangeCost
    ) -> AsyncGenerator[Tensor, None]:
        """The rows [start, end), tile by tile. Closing the generator drops the work that only it waits for."""
        started = time.perf_counter()
        bounds = itertools.pairwise(itertools.accumulate(self._tower.tile_rows(size), initial=0))
        first_rows = {
            TileKey(self._model, file.sha256, size, number): first
            for number, (first, last) in enumerate(bounds)
            if first < end and last > start
        }
        with self._batcher.order() as order:
            if lacking := [key for key in first_rows if not self._batcher.join(order, key)]:
                source = self._pictures.get(file.sha256) or await file.read()
                async with self._cutting:
                    await self._batcher.room()
                    cut_at, loop = time.perf_counter(), asyncio.get_running_loop()
                    tiles = await loop.run_in_executor(self._pixel_threads, self._cut, source, size)
                    cost.preprocess_s = time.perf_counter() - cut_at
                    self._batcher.add(order, {key: tiles[key.number] for key in lacking})
                del source, tiles
            cost.cached = not order.jobs
            for key, first in first_rows.items():
                rows, tower_s = await order.result(key)
                # A tile that another caller asked for may have been running before this range began.
                cost.tower_s = min(cost.tower_s + tower_s, time.perf_counter() - started)
                yield rows[max(start - first, 0) : end - first]

    def _cut(self, source: Image.Image | bytes, size: Size) -> list[Tile]:
        return self._tower.cut(decode_image(source, self._max_pixels) if isinstance(source, bytes) else source, size)
