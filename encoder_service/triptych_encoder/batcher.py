"""Batches the tiles of all callers for the tower, and caches their embeddings."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache
from torch import Tensor

from triptych_common.errors import RequestError, overflow
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.towers import Abandoned, Tile, Tower
from triptych_encoder.turns import Turns
from triptych_kernels import CannotLoad

logger = logging.getLogger(__name__)

_MAX_QUEUED_PIXEL_BYTES = 256 << 20


class TileKey(NamedTuple):
    """A tile's identity. Equal keys have equal embeddings, whoever asks for them."""

    model: str  # The tower's fingerprint.
    adapter: str  # Its `tower_fingerprint`, or BASE.
    content: bytes  # See `tile_digest`.


@dataclass(eq=False)
class _Job:
    """A tile that is queued for the tower or running in it, shared by all the orders that wait for it."""

    key: TileKey
    tenant: Hashable  # That of the order which brought it.
    tile: Tile | None  # None once the tower has taken it, or nobody waits for it.
    is_transient: bool  # Whether its result stays out of the cache.
    waiters: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)
    result: Tensor | RequestError | None = None  # Still None when done, if the tower failed.
    tower_s: float = 0.0
    queued_at: float = field(default_factory=time.perf_counter)


class Order:
    """One caller's claim on some tiles. While it lasts, they are neither dropped nor lost to eviction."""

    def __init__(self, tenant: Hashable, is_transient: bool) -> None:
        self.tenant = tenant
        self.is_transient = is_transient
        self.cached: dict[TileKey, Tensor] = {}
        self.jobs: dict[TileKey, _Job] = {}
        self.num_queued = 0  # Of the jobs, those that it brought itself.

    def __contains__(self, key: TileKey) -> bool:
        return key in self.cached or key in self.jobs

    async def result(self, key: TileKey) -> tuple[Tensor, float]:
        """Waits for a tile's embeddings. Returns them with the tile's share of its batch's seconds in the tower."""
        if key in self.cached:
            return self.cached[key], 0.0
        job = self.jobs[key]
        await job.done.wait()
        if not isinstance(job.result, Tensor):
            raise job.result.anew() if job.result else RequestError("The encoder failed; its log has the cause.")
        return job.result, job.tower_s


class TileBatcher:
    """The queue of tiles in front of the tower, and the cache of embeddings behind it.

    A tile that several callers want is encoded once. Tenants take turns tile by tile, and so do the orders of each. So
    a small image never waits for the whole of a large one, nor for another tenant's backlog. A batch has one adapter.
    The tower runs on `tower_thread`, and the rest on the event loop.
    """

    def __init__(
        self, tower: Tower, tower_thread: Executor, batch_bytes: int, cache_bytes: int, metrics: EncoderMetrics
    ) -> None:
        self.cache: LRUCache[TileKey, Tensor] = LRUCache(cache_bytes, lambda embeddings: embeddings.nbytes)
        self._tower = tower
        self._tower_thread = tower_thread
        self._batch_bytes = batch_bytes
        self._jobs: dict[TileKey, _Job] = {}  # Those that are queued or running, and that somebody waits for.
        self._turns = Turns[_Job]()  # With a queue for each order.
        self._queued_bytes = Counter[Hashable]()  # Of each tenant that has any.
        self._has_work = asyncio.Event()
        self._pixels_released = asyncio.Event()
        self._stages = metrics.stages
        metrics.gauge("encoder_queue_tiles", "Tiles that are queued or being encoded.", lambda: len(self._jobs))
        metrics.gauge("encoder_cache_bytes", "The embedding cache's content.", lambda: self.cache.currsize)

    @contextlib.contextmanager
    def order(self, tenant: Hashable = "", is_transient: bool = False) -> Iterator[Order]:
        """Opens an empty order. Leaving the block drops the tiles that no other order waits for."""
        order = Order(tenant, is_transient)
        try:
            yield order
        finally:
            for job in order.jobs.values():
                job.waiters -= 1
                if not job.waiters:
                    self._forget(job)

    def join(self, order: Order, key: TileKey) -> bool:
        """Adds to the order a tile that is cached or on its way. Returns false if it is neither."""
        if key in order:
            return True
        if (embeddings := self.cache.get(key)) is not None:
            order.cached[key] = embeddings
        elif (job := self._jobs.get(key)) is not None:
            job.waiters += 1
            order.jobs[key] = job
        return key in order

    async def wait_for_room(self, tenant: Hashable) -> None:
        """Waits until the queue can take more tiles. It always can from a tenant that has none there."""
        while tenant in self._queued_bytes and self._queued_bytes.total() >= _MAX_QUEUED_PIXEL_BYTES:
            self._pixels_released.clear()
            await self._pixels_released.wait()

    def add(self, order: Order, tiles: Iterable[tuple[TileKey, Tile]]) -> None:
        """Adds tiles to the order, and queues one of each kind that is neither cached nor on its way."""
        queue: deque[_Job] = deque()
        for key, tile in tiles:
            if not self.join(order, key):
                job = _Job(key, order.tenant, tile, order.is_transient, waiters=1)
                order.jobs[key] = self._jobs[key] = job
                self._queued_bytes[order.tenant] += tile.nbytes
                queue.append(job)
        order.num_queued += len(queue)
        self._turns.add(order.tenant, queue)
        self._has_work.set()

    async def run(self) -> None:
        """Encodes batch after batch, until it is cancelled. It raises if the tower can run nothing any more."""
        while True:
            if batch := self._next_batch():
                for job in batch:
                    self._stages["queue"].observe(time.perf_counter() - job.queued_at)
                await self._encode(batch)
            else:
                self._has_work.clear()
                await self._has_work.wait()

    def _next_batch(self) -> dict[_Job, Tile]:
        """Takes tiles in their turns while the batch's activations fit. The first tile always fits.

        Orders of another adapter than the first tile's are passed over, and have the next turns.
        """
        batch: dict[_Job, Tile] = {}
        needed_bytes = 0

        def suits(job: _Job) -> bool:
            return not batch or job.key.adapter == _adapter_of(batch)

        for job in self._turns.take(lambda job: job.tile is None, suits):
            assert job.tile is not None
            needed_bytes += self._tower.activation_bytes(job.tile)
            if batch and needed_bytes > self._batch_bytes:
                break
            batch[job] = job.tile
            self._release_pixels(job)
        return batch

    async def _encode(self, batch: dict[_Job, Tile]) -> None:
        """Runs a batch and finishes its jobs. If it fails, as for lack of memory, each tile gets a try of its own."""

        def wanted() -> bool:
            return any(job.waiters for job in batch)

        started = time.perf_counter()
        loop = asyncio.get_running_loop()
        failed = False
        try:
            results = await loop.run_in_executor(self._tower_thread, self._run_tower, batch, wanted)
            batch_s = time.perf_counter() - started
            for job, result in zip(batch, results, strict=True):
                job.result = result
                job.tower_s = batch_s / len(batch)
                if isinstance(result, Tensor) and result.nbytes <= self.cache.maxsize and not job.is_transient:
                    self.cache[job.key] = result
            self._stages["tower"].observe(batch_s)
        except Abandoned:
            pass
        except Exception as error:
            logger.exception("the encoder failed on a batch of %d tiles", len(batch))
            if isinstance(error, CannotLoad) and len(batch) == 1:  # Its message is for users.
                next(iter(batch)).result = RequestError(f"This model cannot be served with this item: {error}")
            failed = True
        if failed and len(batch) > 1:  # Outside the handler, whose traceback holds the batch's activations.
            for job, tile in batch.items():
                await self._encode({job: tile})
        elif failed:  # If even a blank tile fails, this one was not the cause.
            blank = self._tower.blank_tile(largest=False)
            await loop.run_in_executor(self._tower_thread, self._tower.run, [blank], lambda: True)
        for job in batch:
            self._forget(job)
            job.done.set()

    def _run_tower(self, batch: Mapping[_Job, Tile], wanted: Callable[[], bool]) -> list[Tensor | RequestError]:
        """On the tower's thread."""
        with self._tower.adapters.applied(_adapter_of(batch)):
            results = self._tower.run([*batch.values()], wanted)
        return [
            embeddings if all(map(math.isfinite, embeddings.aminmax())) else overflow("encoder", "embeddings")
            for embeddings in results
        ]

    def _forget(self, job: _Job) -> None:
        self._release_pixels(job)
        if self._jobs.get(job.key) is job:
            del self._jobs[job.key]

    def _release_pixels(self, job: _Job) -> None:
        if job.tile is not None:
            self._queued_bytes -= Counter({job.tenant: job.tile.nbytes})
            job.tile = None
            self._pixels_released.set()


def _adapter_of(batch: Mapping[_Job, Tile]) -> str:
    return next(iter(batch)).key.adapter
