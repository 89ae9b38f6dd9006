"""A step's paged attention, planned for the Triton kernels."""

import math

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cuda import attention, elementwise
from triptych_kernels.cuda.launch import SMALLEST_DOT, PlanArrays, Upload, dot_width, power_of_two
from triptych_kernels.interface import Heads, KvCache
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch

_PREFILL_ROWS = 64
_MOST_TILE_SUMS = 64 * 128  # Wide heads take fewer rows, so that their sums stay in registers.
_MOST_KEY_BYTES = 16 * 1024  # Of a tile. Consumer cards have 99 KiB of shared memory.
_MAX_SPLITS = 32
_KEYS_PER_SPLIT = 256  # With fewer, merging costs more than splitting gains.
_PROGRAMS_PER_SM = 4


class TritonAttention:
    """A step's `PagedAttention`. Decodes take small tiles, split over their keys, and prefills take tall tiles."""

    def __init__(self, batch: PagedBatch, heads: Heads, upload: Upload, multiprocessors: int) -> None:
        self._heads = heads
        self._padded_dim = dot_width(heads.dim)
        self._prefill_rows = min(_PREFILL_ROWS, max(SMALLEST_DOT, _MOST_TILE_SUMS // self._padded_dim))
        self._tasks = _tasks(batch, heads, self._prefill_rows)
        self._decode_count, self._prefill_count = map(len, self._tasks)
        longest = batch.page_table.shape[1] * PAGE  # Not the lengths, which a replayed plan would outlive.
        to_fill_card = _PROGRAMS_PER_SM * multiprocessors // max(1, self._decode_count * heads.kv)
        self.splits = max(1, min(_MAX_SPLITS, to_fill_card, longest // _KEYS_PER_SPLIT))
        self._arrays = PlanArrays([*self._tasks, *_arrays(batch)], upload)
        self._decodes, self._prefills, self._slots, *self._layout = self._arrays.tensors
        self._table_stride = batch.page_table.shape[1]

    def replan(self, batch: PagedBatch) -> None:
        self._arrays.overwrite([*self._tasks, *_arrays(batch)])

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        return self._rotate(qkv, rotation, self._heads.kv, cache)

    def rotate(self, queries: Tensor, rotation: Tensor) -> Tensor:
        return self._rotate(queries, rotation, 0, KvCache(queries, queries))

    def _rotate(self, qkv: Tensor, rotation: Tensor, kv_heads: int, cache: KvCache) -> Tensor:
        heads = self._heads
        queries = qkv.new_empty(len(qkv), heads.query_width)
        elementwise.rotate_and_store[(len(qkv),)](
            qkv, rotation, self._slots, queries, cache.keys, cache.values,
            HEADS=heads.query, PADDED_HEADS=power_of_two(heads.query), KV_HEADS=kv_heads,
            PADDED_KV_HEADS=power_of_two(heads.kv), DIM=heads.dim, PADDED_DIM=self._padded_dim,
            ROTATED=heads.rotated_dim, INTERLEAVED=heads.interleaved, PAGE=PAGE,
        )  # fmt: skip
        return queries

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        heads = self._heads
        out = torch.empty_like(queries)
        decode_rows = dot_width(heads.group)
        if self._prefill_count:
            self._launch(queries, cache, out, out, self._prefills, self._prefill_count, self._prefill_rows, 1)
        if self._decode_count and self.splits == 1:
            self._launch(queries, cache, out, out, self._decodes, self._decode_count, decode_rows, 1)
        elif self._decode_count:
            shape = (self._decode_count, heads.query, self.splits)
            log_totals = queries.new_empty(shape, dtype=torch.float32)
            partials = log_totals.new_empty((*shape, heads.dim))
            self._launch(queries, cache, partials, log_totals, self._decodes, shape[0], decode_rows, self.splits)
            attention.merge_splits[shape[:2]](
                partials, log_totals, out, self._decodes, self._layout[0], self.splits,
                HEADS=heads.query, DIM=heads.dim, PADDED_DIM=self._padded_dim, MAX_SPLITS=_MAX_SPLITS,
            )  # fmt: skip
        return out

    def _launch(
        self, queries: Tensor, cache: KvCache, out: Tensor, log_totals: Tensor, tasks: Tensor, count: int,
        rows: int, splits: int,
    ) -> None:  # fmt: skip
        heads = self._heads
        row_bytes = self._padded_dim * queries.element_size()
        keys = min(64, max(SMALLEST_DOT, _MOST_KEY_BYTES // row_bytes))
        attention.attend[count, heads.kv, splits](
            queries, cache.keys, cache.values, out, log_totals, tasks, *self._layout,
            self._table_stride, heads.score_scale * math.log2(math.e),
            KV_HEADS=heads.kv, GROUP=heads.group, DIM=heads.dim, PADDED_DIM=self._padded_dim, PAGE=PAGE,
            ROWS=rows, KEYS=keys, SPLIT=splits > 1, num_warps=4, num_stages=2,
        )  # fmt: skip


def _tasks(batch: PagedBatch, heads: Heads, prefill_rows: int) -> tuple[Integers, Integers]:
    """Rows of (sequence, first query row), for decodes and for prefills, of which the longest start first."""
    counts = list(enumerate(np.diff(batch.query_starts).tolist()))
    decodes = [(i, 0) for i, count in counts if count == 1]
    prefills = [(i, row) for i, count in counts if count > 1 for row in range(0, count * heads.group, prefill_rows)]
    return np.array(decodes, np.int32), np.array(prefills[::-1], np.int32)


def _arrays(batch: PagedBatch) -> tuple[Integers, ...]:
    return batch.slots, batch.query_starts, batch.first_keys, batch.end_keys, batch.page_table
