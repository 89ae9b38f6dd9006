"""Runs the tower on tiles from all callers, each tile once. Everything but the tower is on the event loop."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache
from torch import Tensor

from triptych_common.errors import RequestError
from triptych_common.media import Size
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.towers import Abandoned, Tile, Tower

logger = logging.getLogger(__name__)

_QUEUED_PIXEL_BYTES = 256 << 20


class TileKey(NamedTuple):
    model: str
    sha256: bytes
    size: Size
    number: int


@dataclass(eq=False)
class _Job:
    key: TileKey
    tile: Tile | None  # Until the tower takes it.
    waiters: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)
    rows: Tensor | None = None  # Still None when done, if the tower failed.
    tower_s: float = 0.0
    queued_at: float = field(default_factory=time.perf_counter)


class Order:
    """One caller's claim on some tiles. While it lasts, they are neither dropped nor lost to eviction."""

    def __init__(self) -> None:
        self.cached: dict[TileKey, Tensor] = {}
        self.jobs: dict[TileKey, _Job] = {}

    async def result(self, key: TileKey) -> tuple[Tensor, float]:
        """A tile's rows, and its share of the tower's seconds."""
        if key in self.cached:
            return self.cached[key], 0.0
        job = self.jobs[key]
        await job.done.wait()
        if job.rows is None:
            raise RequestError("The tower failed; the encoder's log has the cause.")
        return job.rows, job.tower_s


class TileBatcher:
    """Orders take turns tile by tile, so a small image never waits for the whole of a large one."""

    def __init__(
        self, tower: Tower, tower_thread: Executor, batch_bytes: int, cache_bytes: int, metrics: EncoderMetrics
    ) -> None:
        self.cache: LRUCache[TileKey, Tensor] = LRUCache(cache_bytes, lambda embeddings: embeddings.nbytes)
        self._tower, self._tower_thread, self._batch_bytes = tower, tower_thread, batch_bytes
        self._jobs: dict[TileKey, _Job] = {}  # Queued or running, and waited for.
        self._turns: deque[deque[_Job]] = deque()
        self._queued_bytes = 0
        self._has_work, self._tile_left = asyncio.Event(), asyncio.Event()
        self._stages = metrics.stages
        metrics.gauge("encoder_queue_tiles", "Tiles that wait for the tower or are in it.", lambda: len(self._jobs))
        metrics.gauge("encoder_cache_bytes", "The embedding cache's content.", lambda: self.cache.currsize)

    @contextlib.contextmanager
    def order(self) -> Iterator[Order]:
        order = Order()
        try:
            yield order
        finally:
            for job in order.jobs.values():
                job.waiters -= 1
                if not job.waiters:
                    self._forget(job)

    def join(self, order: Order, key: TileKey) -> bool:
        """Claims a tile that is cached or on its way. False if it is neither."""
        if (rows := self.cache.get(key)) is not None:
            order.cached[key] = rows
        elif (job := self._jobs.get(key)) is not None:
            job.waiters += 1
            order.jobs[key] = job
        return key in order.cached or key in order.jobs

    async def room(self) -> None:
        """Waits until the queue can take more tiles."""
        while self._queued_bytes >= _QUEUED_PIXEL_BYTES:
            self._tile_left.clear()
            await self._tile_left.wait()

    def add(self, order: Order, tiles: Mapping[TileKey, Tile]) -> None:
        turn: deque[_Job] = deque()
        for key, tile in tiles.items():
            if not self.join(order, key):
                order.jobs[key] = self._jobs[key] = _Job(key, tile, waiters=1)
                self._queued_bytes += tile.nbytes
                turn.append(order.jobs[key])
        self._turns.append(turn)
        self._has_work.set()

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            if batch := self._next_batch():
                for job in batch:
                    self._stages["queue"].observe(time.perf_counter() - job.queued_at)
                await self._encode(batch)
            else:
                self._has_work.clear()
                await self._has_work.wait()

    def _next_batch(self) -> dict[_Job, Tile]:
        batch: dict[_Job, Tile] = {}
        needed_bytes = 0
        while self._turns:
            turn = self._turns[0]
            if not turn:
                self._turns.popleft()
            elif (tile := turn[0].tile) is None:
                turn.popleft()
            else:
                needed_bytes += self._tower.activation_bytes(tile)
                if batch and needed_bytes > self._batch_bytes:
                    break
                batch[turn[0]] = tile
                self._release_pixels(turn.popleft())
                self._turns.rotate(-1)
        return batch

    async def _encode(self, batch: dict[_Job, Tile]) -> None:
        """If it fails, as for lack of memory, each tile gets a try of its own."""

        def wanted() -> bool:
            return any(job.waiters for job in batch)

        started, failed = time.perf_counter(), False
        try:
            loop = asyncio.get_running_loop()
            results = await loop.run_in_executor(self._tower_thread, self._tower.run, [*batch.values()], wanted)
            for job, rows in zip(batch, results, strict=True):
                job.rows, job.tower_s = rows, (time.perf_counter() - started) / len(batch)
                if rows.nbytes <= self.cache.maxsize:
                    self.cache[job.key] = rows
            self._stages["tower"].observe(time.perf_counter() - started)
        except Abandoned:
            pass
        except Exception:
            logger.exception("the tower failed on a batch of %d tiles", len(batch))
            failed = True
        if failed and len(batch) > 1:
            for job, tile in batch.items():
                await self._encode({job: tile})
        for job in batch:
            self._forget(job)
            job.done.set()

    def _forget(self, job: _Job) -> None:
        self._release_pixels(job)
        if self._jobs.get(job.key) is job:
            del self._jobs[job.key]

    def _release_pixels(self, job: _Job) -> None:
        if job.tile is not None:
            self._queued_bytes -= job.tile.nbytes
            job.tile = None
            self._tile_left.set()
