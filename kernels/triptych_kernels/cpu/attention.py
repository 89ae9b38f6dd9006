"""Attention that reads pages in place, with a running softmax.

A task is one KV head and up to TASK_ROWS query rows of one sequence, where a row is a token and one head of
its group. Keys are taken in chunks that start at fixed positions, and a hidden key adds exactly zero, so a
token's result does not depend on how its prompt was split into steps.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from triptych_kernels.cpu.simd import (
    LANES,
    Pointer,
    at,
    ceil_div,
    claim,
    exp2,
    lane_max,
    lane_sum,
    load,
    maximum,
    pointer,
    scratch,
    splat,
    store,
)
from triptych_kernels.cpu.target import TILE_ROWS, helper, kernel
from triptych_kernels.cpu.tile import score_tile, value_tile
from triptych_kernels.interface import PAGE, Heads, Integers, PagedBatch

MAX_HEAD_DIM = 256
TASK_ROWS = 48
_CHUNK = 256
_SCORE_STRIDE = _CHUNK + LANES  # Not a power of two, which would put every row in the same cache sets.
_SCORE_FLOATS = TASK_ROWS * _SCORE_STRIDE
_HEAD_FLOATS = TASK_ROWS * MAX_HEAD_DIM
_LOG2_E = math.log2(math.e)


def plan_tasks(batch: PagedBatch, heads: Heads) -> Integers:
    """Rows of (sequence, first query row), the longest contexts of each sequence first."""
    rows = np.diff(batch.query_starts) * heads.group
    tasks = [(i, first) for i, count in enumerate(rows.tolist()) for first in range(0, count, TASK_ROWS)]
    return np.array(tasks[::-1], np.int32)


@helper
def _softmax_step(
    scores: Pointer, visible: int, span: int, peak: Pointer, total: Pointer, mix: Pointer, dim: int
) -> None:
    """Turns one row's scores into weights, and rescales what it has mixed so far to the new peak."""
    for key in range(max(visible, 0), span):
        scores[key] = -np.inf
    peaks = splat(peak[0])
    for key in range(0, span, LANES):
        peaks = maximum(peaks, load(scores, key))
    new_peak = lane_max(peaks)
    sums = splat(0.0)
    for key in range(0, span, LANES):
        weights = exp2(load(scores, key) - new_peak)
        store(scores, key, weights)
        sums = sums + weights
    if new_peak != peak[0]:
        fade = exp2(splat(peak[0] - new_peak))
        for i in range(0, dim, LANES):
            store(mix, i, load(mix, i) * fade)
        total[0] *= lane_max(fade)
        peak[0] = new_peak
    total[0] += lane_sum(sums)


@helper
def _attend_task(
    queries: Pointer, query_stride: int, out: Pointer, out_stride: int, first_row: int, rows: int, group: int,
    dim: int, keys: Pointer, values: Pointer, kv_heads: int, pages: Pointer, cached: int, context: int,
    skip: int,
) -> None:  # fmt: skip
    """`queries` and `out` start at the sequence's first token and the group's first head, `keys` and `values`
    at the KV head. Token t sees the keys from `skip` up to min(context, cached + t + 1)."""
    scaled, mixed, scores = scratch(_HEAD_FLOATS), scratch(_HEAD_FLOATS), scratch(_SCORE_FLOATS)
    peaks, totals = scratch(TASK_ROWS), scratch(TASK_ROWS)
    padded_dim = ceil_div(dim, LANES) * LANES
    scale = np.float32(_LOG2_E / math.sqrt(dim))
    for row in range(rows):
        query = at(queries, (first_row + row) // group * query_stride + (first_row + row) % group * dim)
        for i in range(dim):
            scaled[row * dim + i] = query[i] * scale
        for i in range(0, padded_dim, LANES):
            store(mixed, row * padded_dim + i, splat(0.0))
        peaks[row], totals[row] = -np.inf, 0.0

    seen = min(context, cached + (first_row + rows - 1) // group + 1)
    for chunk in range(0, seen, _CHUNK):
        length = min(_CHUNK, seen - chunk)
        count, chunk_pages = ceil_div(length, PAGE), at(pages, chunk // PAGE)
        for row in range(0, rows, TILE_ROWS):
            score_tile(
                min(TILE_ROWS, rows - row), at(scores, row * _SCORE_STRIDE), _SCORE_STRIDE,
                at(scaled, row * dim), dim, keys, kv_heads * dim * PAGE, chunk_pages, count,
                values, kv_heads * padded_dim * PAGE,
            )  # fmt: skip
        for row in range(rows):
            for key in range(skip - chunk):
                scores[row * _SCORE_STRIDE + key] = -np.inf
            visible = min(length, cached + (first_row + row) // group + 1 - chunk)
            _softmax_step(
                at(scores, row * _SCORE_STRIDE), visible, count * PAGE,
                at(peaks, row), at(totals, row), at(mixed, row * padded_dim), padded_dim,
            )  # fmt: skip
        for i in range(0, padded_dim, LANES):
            for row in range(0, rows, TILE_ROWS):
                value_tile(
                    min(TILE_ROWS, rows - row), at(mixed, row * padded_dim + i), padded_dim,
                    at(scores, row * _SCORE_STRIDE), _SCORE_STRIDE,
                    at(values, i * PAGE), kv_heads * padded_dim * PAGE, chunk_pages, length,
                )  # fmt: skip

    for row in range(rows):
        target = at(out, (first_row + row) // group * out_stride + (first_row + row) % group * dim)
        share = np.float32(1) / totals[row]
        for i in range(dim):
            target[i] = mixed[row * padded_dim + i] * share


@kernel
def attend(
    queries: Any, keys: Any, values: Any, tasks: Any, query_starts: Any, context_lens: Any, page_table: Any,
    skips: Any, causal: bool, out: Any, threads: int,
) -> None:  # fmt: skip
    """Each row of `queries` starts with the query heads, and may go on with anything."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    kv_heads, dim = keys.shape[1], keys.shape[2]
    query_stride, out_stride = queries.shape[1], out.shape[1]
    group = out_stride // dim // kv_heads
    for _ in prange(threads):
        number = claim(pointer(counter))
        while number < len(tasks) * kv_heads:
            head, task = number // len(tasks), number % len(tasks)
            sequence, first_row = tasks[task, 0], int(tasks[task, 1])
            start, context = int(query_starts[sequence]), int(context_lens[sequence])
            tokens = query_starts[sequence + 1] - start
            _attend_task(
                at(pointer(queries), start * query_stride + head * group * dim), query_stride,
                at(pointer(out), start * out_stride + head * group * dim), out_stride,
                first_row, min(TASK_ROWS, tokens * group - first_row), group, dim,
                at(pointer(keys), head * dim * PAGE), at(pointer(values), head * values.shape[2] * PAGE * LANES),
                kv_heads, at(pointer(page_table), sequence * page_table.shape[1]),
                context - tokens if causal else context, context, int(skips[sequence]),
            )  # fmt: skip
            number = claim(pointer(counter))
