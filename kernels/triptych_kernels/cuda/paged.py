"""A step's paged attention, planned for the Triton kernels."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cuda import attention, elementwise
from triptych_kernels.cuda.launch import SMALLEST_DOT, PlanArrays, Upload, dot_width, power_of_two
from triptych_kernels.interface import Heads, KvCache
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch

_MAX_SPLITS = 64
_KEYS_PER_SPLIT = 128  # With fewer, merging costs more than splitting gains.


class Tile(NamedTuple):
    """How a program of the kernel is shaped."""

    rows: int
    keys: int
    programs_per_sm: int  # Keys are split until the card has this many.
    clear_loop: bool
    warps: int = 4
    stages: int = 3


def _decode_tile(heads: Heads, key_bytes: int) -> Tile:
    return Tile(dot_width(heads.group), _keys_at_once(key_bytes), programs_per_sm=4, clear_loop=False)


def _prefill_tile(heads: Heads, key_bytes: int) -> Tile:
    """Wide heads take fewer rows, so that their sums stay in registers."""
    rows = min(64, max(SMALLEST_DOT, 64 * 128 // dot_width(heads.dim)))
    return Tile(rows, _keys_at_once(key_bytes), programs_per_sm=2, clear_loop=True)


def _keys_at_once(key_bytes: int) -> int:
    return min(64, max(SMALLEST_DOT, 16 * 1024 // key_bytes))


class _Launch(NamedTuple):
    tile: Tile
    tasks: Integers  # Rows of (sequence, first query row).
    splits: int
    most_rows: int  # That any task has.


class TritonAttention:
    """A step's `PagedAttention`. Decodes take short tiles and prefills tall ones. If they are few, they split keys."""

    def __init__(
        self, batch: PagedBatch, heads: Heads, dtype: torch.dtype, upload: Upload, multiprocessors: int
    ) -> None:
        self._heads = heads
        self._padded_dim = dot_width(heads.dim)
        self._table_stride = batch.page_table.shape[1]
        key_bytes = self._padded_dim * dtype.itemsize
        counts = np.diff(batch.query_starts)
        self.launches = [
            self._launch_of(tile_of(heads, key_bytes), counts * chosen, multiprocessors)
            for tile_of, chosen in ((_prefill_tile, counts > 1), (_decode_tile, counts == 1))
            if chosen.any()
        ]
        self._arrays = PlanArrays(self._integers(batch), upload)
        self._slots, *self._layout = self._arrays.tensors[:5]
        self._tasks = self._arrays.tensors[5:]

    def replan(self, batch: PagedBatch) -> None:
        self._arrays.overwrite(self._integers(batch))

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        return self._rotate(qkv, rotation, self._heads.kv, cache)

    def rotate(self, queries: Tensor, rotation: Tensor) -> Tensor:
        return self._rotate(queries, rotation, 0, KvCache(queries, queries))

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        out = torch.empty_like(queries)
        for launch, tasks in zip(self.launches, self._tasks, strict=True):
            self._attend(launch, tasks, queries, cache, out)
        return out

    def _launch_of(self, tile: Tile, counts: Integers, multiprocessors: int) -> _Launch:
        """For sequences of these numbers of tokens. The last rows see the most keys, so they start first."""
        heights = (counts * self._heads.group).tolist()
        tasks = [(sequence, row) for sequence, height in enumerate(heights) for row in range(0, height, tile.rows)]
        to_fill_card = tile.programs_per_sm * multiprocessors // (len(tasks) * self._heads.kv)
        longest = self._table_stride * PAGE  # Not the lengths, which a replayed plan would outlive.
        splits = max(1, min(_MAX_SPLITS, to_fill_card, longest // _KEYS_PER_SPLIT))
        return _Launch(tile, np.array(tasks[::-1], np.int32), splits, min(tile.rows, max(heights)))

    def _integers(self, batch: PagedBatch) -> list[Integers]:
        layout = [batch.query_starts, batch.first_keys, batch.end_keys, batch.page_table]
        return [batch.slots, *layout, *(launch.tasks for launch in self.launches)]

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

    def _attend(self, launch: _Launch, tasks: Tensor, queries: Tensor, cache: KvCache, out: Tensor) -> None:
        heads = self._heads
        tile = launch.tile
        programs = len(launch.tasks) * heads.kv
        shape = {"KV_HEADS": heads.kv, "GROUP": heads.group, "DIM": heads.dim, "PADDED_DIM": self._padded_dim}
        partials = log_totals = out
        if launch.splits > 1:
            log_totals = queries.new_empty((programs, tile.rows, launch.splits), dtype=torch.float32)
            partials = log_totals.new_empty((*log_totals.shape, heads.dim))
        attention.attend[programs, launch.splits](
            queries, cache.keys, cache.values, partials, log_totals, tasks, *self._layout, self._table_stride,
            heads.score_scale * cache.key_scale * math.log2(math.e), cache.value_scale,
            **shape, PAGE=PAGE, ROWS=tile.rows, KEYS=tile.keys, SPLIT=launch.splits > 1, CLEAR_LOOP=tile.clear_loop,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if launch.splits > 1:
            attention.merge_splits[programs, launch.most_rows](
                partials, log_totals, out, tasks, self._layout[0], launch.splits,
                **shape, ROWS=tile.rows, MAX_SPLITS=_MAX_SPLITS,
            )  # fmt: skip
