"""A step's paged attention, planned for the Triton kernels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cuda import attention, elementwise
from triptych_kernels.cuda.attention_tasks import MAX_SPLITS, Tasks, divide
from triptych_kernels.cuda.launch import SMALLEST_DOT, Card, PlanArrays, Upload, dot_width, power_of_two
from triptych_kernels.interface import Heads, KvCache
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch


class Tile(NamedTuple):
    """How a program of the kernel is shaped."""

    rows: int
    keys: int
    clear_loop: bool
    stages: int
    warps: int = 4
    programs_per_sm: int = 2  # Keys are split until the card has this many.


def _decode_tile(heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype) -> Tile:
    """A key's address is itself loaded, so it takes five stages to have two chunks of keys on their way."""
    chunk_bytes = 32 * 1024 if kv_dtype.itemsize == 1 and dtype.itemsize == 2 else 16 * 1024
    keys = _keys_within(chunk_bytes, heads, dtype)
    return Tile(dot_width(heads.group), keys, clear_loop=False, stages=5 if dtype.itemsize == 2 else 3)


def _prefill_tile(heads: Heads, dtype: torch.dtype, card: Card) -> Tile:
    """Wide heads take fewer rows or more warps, so that their sums stay in registers."""
    width = dot_width(heads.dim)
    if dtype.itemsize == 2 and card.is_hopper:
        keys = _keys_within(32 * 1024, heads, dtype)
        stages = 5 if width <= 128 else 3 if width == 256 else 2
        return Tile(128 if width <= 256 else 64, keys, clear_loop=True, stages=stages, warps=8, programs_per_sm=1)
    rows = min(64, max(SMALLEST_DOT, 64 * 128 // width))
    return Tile(rows, min(64, _keys_within(16 * 1024, heads, dtype)), clear_loop=True, stages=3)


def _keys_within(chunk_bytes: int, heads: Heads, dtype: torch.dtype) -> int:
    return min(128, max(SMALLEST_DOT, chunk_bytes // (dot_width(heads.dim) * dtype.itemsize)))


class Launch(NamedTuple):
    """The attention of a step's decodes, or of its prefills."""

    tile: Tile
    places: int  # How many tasks fill the card.
    tasks: Tasks
    merged_rows: int  # Of each tile.


class TritonAttention:
    """A step's `PagedAttention`. Decodes take short tiles and prefills tall ones."""

    def __init__(
        self,
        batch: PagedBatch,
        heads: Heads,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        upload: Upload,
        card: Card,
    ) -> None:
        self._heads = heads
        self._padded_dim = dot_width(heads.dim)
        self._multiprocessors = card.multiprocessors
        self._decode_tile = _decode_tile(heads, dtype, kv_dtype)
        self._prefill_tile = _prefill_tile(heads, dtype, card)
        self.launches = list(self._launches_of(batch))
        self._arrays = PlanArrays(self._integers(batch), upload)
        *tables, self._slots, self._first_keys, self._end_keys, self._page_table = self._arrays.tensors
        self._tables = list(zip(tables[::2], tables[1::2], strict=True))

    def replan(self, batch: PagedBatch) -> None:
        self.launches = list(self._launches_of(batch))
        self._arrays.overwrite(self._integers(batch))

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        return self._rotate(qkv, rotation, self._heads.kv, cache)

    def rotate(self, queries: Tensor, rotation: Tensor) -> Tensor:
        return self._rotate(queries, rotation, 0, KvCache(queries, queries))

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        out = torch.empty_like(queries)
        for launch, (attends, merges) in zip(self.launches, self._tables, strict=True):
            self._attend(launch, attends, merges, queries, cache, out)
        return out

    def _launches_of(self, batch: PagedBatch) -> Iterator[Launch]:
        counts = batch.query_starts[1:] - batch.query_starts[:-1]
        if len(prefills := np.flatnonzero(counts > 1).astype(np.int32)):
            yield self._launch_of(batch, prefills, self._prefill_tile)
        if len(decodes := np.flatnonzero(counts == 1).astype(np.int32)):
            tile, places, tasks, _ = self._launch_of(batch, decodes, self._decode_tile)
            yield Launch(tile, places, tasks.for_any_keys(len(decodes), places), self._heads.group)

    def _launch_of(self, batch: PagedBatch, sequences: Integers, tile: Tile) -> Launch:
        places = max(1, tile.programs_per_sm * self._multiprocessors // self._heads.kv)
        tasks = divide(batch, sequences, self._heads.group, tile.rows, tile.keys, places)
        return Launch(tile, places, tasks, tile.rows)

    def _integers(self, batch: PagedBatch) -> list[Integers]:
        """The page table is last, since a replay's may be smaller."""
        tables = (table for launch in self.launches for table in launch.tasks)
        return [*tables, batch.slots, batch.first_keys, batch.end_keys, batch.page_table]

    def _rotate(self, qkv: Tensor, rotation: Tensor, kv_heads: int, cache: KvCache) -> Tensor:
        heads = self._heads
        queries = qkv.new_empty(len(qkv), heads.query_width)
        largest = None if cache.keys.dtype == qkv.dtype else torch.finfo(cache.keys.dtype).max
        elementwise.rotate_and_store[(len(qkv),)](
            qkv, rotation, self._slots, queries, cache.keys, cache.values, cache.key_scale, cache.value_scale,
            HEADS=heads.query, PADDED_HEADS=power_of_two(heads.query), KV_HEADS=kv_heads,
            PADDED_KV_HEADS=power_of_two(heads.kv), DIM=heads.dim, PADDED_DIM=self._padded_dim,
            ROTATED=heads.rotated_dim, INTERLEAVED=heads.interleaved, PAGE=PAGE, LARGEST=largest,
        )  # fmt: skip
        return queries

    def _attend(
        self, launch: Launch, attends: Tensor, merges: Tensor, queries: Tensor, cache: KvCache, out: Tensor
    ) -> None:
        heads = self._heads
        tile = launch.tile
        shape = {"KV_HEADS": heads.kv, "GROUP": heads.group, "DIM": heads.dim, "PADDED_DIM": self._padded_dim}
        log_totals = queries.new_empty((launch.places, heads.kv, tile.rows), dtype=torch.float32)
        partials = log_totals.new_empty((*log_totals.shape, heads.dim))
        attention.attend[(len(launch.tasks.attends) * heads.kv,)](
            queries, cache.keys, cache.values, out, partials, log_totals,
            attends, self._first_keys, self._end_keys, self._page_table,
            heads.score_scale * cache.key_scale * math.log2(math.e), cache.value_scale,
            **shape, PAGE=PAGE, ROWS=tile.rows, KEYS=tile.keys, CLEAR_LOOP=tile.clear_loop,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if len(launch.tasks.merges):
            attention.merge_splits[len(launch.tasks.merges) * heads.kv, launch.merged_rows](
                partials, log_totals, out, merges, tile.rows, **shape, MAX_SPLITS=MAX_SPLITS
            )
