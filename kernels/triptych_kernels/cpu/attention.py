"""Attention that reads pages in place, with a running softmax.

A task is one KV head and up to TASK_ROWS query rows of one sequence, where a row is a token and one head of
its group. Keys are taken in chunks that start at fixed positions, and a hidden key adds exactly zero, so a
token's result does not depend on how its prompt was split into steps.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba import from_dtype, prange, types

from triptych_kernels.cpu.attention_tiles import FIRST, WARM, score_tile, value_tile
from triptych_kernels.cpu.kv_elements import FP8_READ_SCALE, pointer_type
from triptych_kernels.cpu.simd import (
    FLOAT_POINTER,
    LANES,
    Pointer,
    at,
    call,
    ceil_div,
    exp2,
    floats_at,
    ints_at,
    lane_max,
    lane_sum,
    load,
    maximum,
    pointer,
    scratch,
    small_exp2,
    splat,
    store,
)
from triptych_kernels.cpu.target import TILE_ROWS, TILE_VECTORS, helper, kernel, native
from triptych_kernels.cpu.tasks import count
from triptych_kernels.cpu.tile import expect
from triptych_kernels.interface import Heads, KvCache
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch

MAX_HEAD_DIM = 512
TASK_ROWS = 96
_CHUNK = 256
_VALUE_KEYS = _CHUNK // TILE_VECTORS  # The values that one tile reads stay in L1 for the next.
_SCORE_STRIDE = _CHUNK + LANES  # Not a power of two, which would put every row in the same cache sets.
_SCORE_FLOATS = TASK_ROWS * _SCORE_STRIDE
_QUERY_STRIDE = MAX_HEAD_DIM + LANES  # A constant, which spares the inner loop its address arithmetic.
_HEAD_FLOATS = TASK_ROWS * _QUERY_STRIDE
_WIDENED_FLOATS = MAX_HEAD_DIM * PAGE * TILE_VECTORS  # A score tile's keys. A value tile reads no more.
_TOTAL_FLOATS = TASK_ROWS * LANES
_NO_PEAK = -1e30  # Finite, so that a row which sees nothing of its first chunks gets weights of zero, and not NaN.

_FUNCTIONS = ("task_function", "store_function")
_ADDRESSES = ("tasks", "query_starts", "page_table", "slots", "first_keys", "end_keys")
_NUMBERS = ("tasks_per_head", "table_stride", "heads", "kv_heads", "dim", "rotated_dim", "interleaved")
PLAN = np.dtype([(name, np.int64) for name in (*_FUNCTIONS, *_ADDRESSES, *_NUMBERS)] + [("scale_log2", np.float64)])
"""A PagedBatch and its tasks as kernels see them. `_ADDRESSES` are those of int32 arrays."""

CACHE = np.dtype(
    [
        ("keys", np.int64),  # Addresses. The plan's functions know the elements' type.
        ("values", np.int64),
        ("key_scale", np.float32),
        ("value_scale", np.float32),
        ("read_scale", np.float32),  # What the tiles leave out of an element.
    ],
    align=True,
)
"""A KvCache as kernels see it."""


def cache_fields(cache: KvCache) -> tuple[float, ...]:
    """Its record of CACHE."""
    read_scale = FP8_READ_SCALE if cache.keys.dtype == torch.float8_e4m3fn else 1.0
    return cache.keys.data_ptr(), cache.values.data_ptr(), cache.key_scale, cache.value_scale, read_scale


def plan_tasks(batch: PagedBatch, heads: Heads) -> Integers:
    """Rows of (sequence, first query row), the longest contexts of each sequence first."""
    rows = np.diff(batch.query_starts) * heads.group
    tasks = [(i, first) for i, count in enumerate(rows.tolist()) for first in range(0, count, TASK_ROWS)]
    return np.array(tasks[::-1], np.int32)


@helper
def _masked_peak(scores: Pointer, first: int, end: int, span: int, peak: np.float32) -> np.float32:
    """Hides one row's scores outside [first, end), and gives the largest of the others and `peak`."""
    if first > 0 or end < span:
        for key in range(min(first, span)):
            scores[key] = -np.inf
        for key in range(max(end, 0), span):
            scores[key] = -np.inf
    peaks = splat(peak)
    for key in range(0, span, LANES):
        peaks = maximum(peaks, load(scores, key))
    return lane_max(peaks)


@helper
def _softmax_step(
    scores: Pointer, rows: int, span: int, peaks: Pointer, fades: Pointer, totals: Pointer, mixed: Pointer, dim: int
) -> None:  # fmt: skip
    """Turns a chunk's scores into weights, and rescales what the rows have summed and mixed so far.

    `fades` come as each row's old peak less its new one. A row's total is a vector, whose lanes are added at the end.
    """
    for row in range(0, rows, LANES):
        store(fades, row, exp2(load(fades, row)))
    for row in range(rows):
        peak = peaks[row]
        fade = fades[row]
        sums = load(totals, row * LANES) * fade
        for i in range(row * dim, (row + 1) * dim, LANES):
            store(mixed, i, load(mixed, i) * fade)
        for key in range(row * _SCORE_STRIDE, row * _SCORE_STRIDE + span, LANES):
            weights = small_exp2(load(scores, key) - peak)
            store(scores, key, weights)
            sums = sums + weights
        store(totals, row * LANES, sums)


@helper
def _height(row: int, rows: int) -> int:
    """Of the tile that starts at this row."""
    if rows <= TILE_ROWS or rows - row < TILE_ROWS:
        return rows - row
    return WARM if row else FIRST


@helper
def _score(
    scores: Pointer, queries: Pointer, rows: int, dim: int, keys: Pointer, values: Pointer, kv_heads: int,
    pages: Pointer, page_count: int, pages_left: int, widened: Pointer,
) -> None:  # fmt: skip
    page = 0
    key_size = dim * PAGE
    value_size = ceil_div(dim, LANES) * LANES * PAGE
    tiles = ceil_div(rows, TILE_ROWS)
    share = ceil_div(dim, tiles) * PAGE
    while page < page_count:
        width = TILE_VECTORS if page + TILE_VECTORS <= page_count else 1
        following = at(pages, min(page + width, pages_left - width))
        for tile in range(tiles):
            row = tile * TILE_ROWS
            for i in range(width if tiles > 1 else 0):  # Each tile prefetches its share, as a lone one does itself.
                for line in range(tile * share, min(key_size, (tile + 1) * share), PAGE):
                    expect(keys, following[i] * kv_heads * key_size + line)
                    expect(values, pages[page + i] * kv_heads * value_size + line)
            score_tile(
                _height(row, rows), width, at(scores, row * _SCORE_STRIDE + page * PAGE), _SCORE_STRIDE,
                at(queries, row * _QUERY_STRIDE), _QUERY_STRIDE, dim,
                keys, kv_heads * key_size, at(pages, page), following, values, kv_heads * value_size, widened,
            )  # fmt: skip
        page += width


@helper
def _mix(
    mixed: Pointer, weights: Pointer, rows: int, dim: int, values: Pointer, kv_heads: int, pages: Pointer, length: int,
    widened: Pointer,
) -> None:  # fmt: skip
    column = 0
    while column < dim:
        vectors = TILE_VECTORS if column + TILE_VECTORS * LANES <= dim else 1
        for key in range(0, length, _VALUE_KEYS):
            for row in range(0, rows, TILE_ROWS):
                value_tile(
                    _height(row, rows), vectors, at(mixed, row * dim + column), dim,
                    at(weights, row * _SCORE_STRIDE + key), _SCORE_STRIDE,
                    at(values, column * PAGE), kv_heads * dim * PAGE, at(pages, key // PAGE),
                    min(_VALUE_KEYS, length - key), widened,
                )  # fmt: skip
        column += vectors * LANES


@helper
def _attend_rows(
    queries: Pointer, query_stride: int, out: Pointer, out_stride: int, first_row: int, rows: int, group: int,
    dim: int, keys: Pointer, values: Pointer, kv_heads: int, pages: Pointer, first_keys: Pointer, end_keys: Pointer,
    scale: np.float32, value_scale: np.float32,
) -> None:  # fmt: skip
    """`queries` and `out` start at the sequence's first token and the group's first head, `keys` and `values`
    at the KV head. Token t sees the keys from first_keys[t] up to end_keys[t]."""
    scaled = scratch(_HEAD_FLOATS)
    mixed = scratch(_HEAD_FLOATS)
    scores = scratch(_SCORE_FLOATS)
    widened = scratch(_WIDENED_FLOATS)
    peaks = scratch(TASK_ROWS)
    totals = scratch(_TOTAL_FLOATS)
    fades = scratch(TASK_ROWS)
    padded_dim = ceil_div(dim, LANES) * LANES
    for row in range(rows):  # Tokens lie too far apart for the processor's own prefetching.
        token, head = divmod(first_row + row, group)
        for i in range(head * dim, (head + 1) * dim, LANES):
            expect(queries, token * query_stride + i)
            expect(out, token * out_stride + i)
    for row in range(rows):
        token, head = divmod(first_row + row, group)
        query = at(queries, token * query_stride + head * dim)
        for i in range(dim):
            scaled[row * _QUERY_STRIDE + i] = query[i] * scale
        for i in range(0, padded_dim, LANES):
            store(mixed, row * padded_dim + i, splat(0.0))
        peaks[row] = _NO_PEAK
        store(totals, row * LANES, splat(0.0))

    first_seen = first_keys[first_row // group] // PAGE * PAGE
    seen = int(end_keys[(first_row + rows - 1) // group])
    for boundary in range(first_seen // _CHUNK * _CHUNK, seen, _CHUNK):
        chunk = max(boundary, first_seen)
        length = min(boundary + _CHUNK, seen) - chunk
        page_count = ceil_div(length, PAGE)
        chunk_pages = at(pages, chunk // PAGE)
        pages_left = ceil_div(seen - chunk, PAGE)
        _score(scores, scaled, rows, dim, keys, values, kv_heads, chunk_pages, page_count, pages_left, widened)
        span = page_count * PAGE
        for row in range(rows):  # All peaks come first, so that no row's weights wait for theirs.
            token = (first_row + row) // group
            own = at(scores, row * _SCORE_STRIDE)
            peak = _masked_peak(own, first_keys[token] - chunk, end_keys[token] - chunk, span, peaks[row])
            fades[row] = peaks[row] - peak
            peaks[row] = peak
        _softmax_step(scores, rows, span, peaks, fades, totals, mixed, padded_dim)
        _mix(mixed, scores, rows, padded_dim, values, kv_heads, chunk_pages, length, widened)

    for row in range(rows):
        token, head = divmod(first_row + row, group)
        target = at(out, token * out_stride + head * dim)
        share = value_scale / lane_sum(load(totals, row * LANES))
        for i in range(dim):
            target[i] = mixed[row * padded_dim + i] * share


@helper
def task_count(plan: Any) -> int:
    return plan.tasks_per_head * plan.kv_heads


@functools.cache
def task_function(kv_dtype: torch.dtype) -> int:
    """The address of the code that runs a task on a cache of this type. The first call compiles it."""
    rows = FLOAT_POINTER, types.int64, FLOAT_POINTER
    elements = pointer_type(kv_dtype)
    return native(_task, types.int64, from_dtype(PLAN), *rows, from_dtype(CACHE), elements, elements).address


@helper
def run_task(number: int, plan: Any, queries: Pointer, query_stride: int, out: Pointer, cache: Any) -> None:
    keys, values = floats_at(cache.keys), floats_at(cache.values)
    call(plan.task_function, (number, plan, queries, query_stride, out, cache, keys, values))


def _task(
    number: int,
    plan: Any,
    queries: Pointer,
    query_stride: int,
    out: Pointer,
    cache: Any,
    keys: Pointer,
    values: Pointer,
) -> None:
    head, task = number // plan.tasks_per_head, number % plan.tasks_per_head
    sequence = int(ints_at(plan.tasks)[2 * task])
    first_row = int(ints_at(plan.tasks)[2 * task + 1])
    start = int(ints_at(plan.query_starts)[sequence])
    tokens = ints_at(plan.query_starts)[sequence + 1] - start
    group = plan.heads // plan.kv_heads
    dim = plan.dim
    _attend_rows(
        at(queries, start * query_stride + head * group * dim), query_stride,
        at(out, (start * plan.heads + head * group) * dim), plan.heads * dim,
        first_row, min(TASK_ROWS, tokens * group - first_row), group, dim,
        at(keys, head * dim * PAGE), at(values, head * ceil_div(dim, LANES) * PAGE * LANES),
        plan.kv_heads, at(ints_at(plan.page_table), sequence * plan.table_stride),
        at(ints_at(plan.first_keys), start), at(ints_at(plan.end_keys), start),
        np.float32(plan.scale_log2) * cache.key_scale * cache.read_scale, cache.value_scale * cache.read_scale,
    )  # fmt: skip


@helper
def _work(counter: Pointer, plan: Any, queries: Any, cache: Any, out: Any) -> None:
    number = count(counter)
    while number < task_count(plan[0]):
        run_task(number, plan[0], pointer(queries), queries.shape[1], pointer(out), cache[0])
        number = count(counter)


@kernel
def attend(plan: Any, queries: Any, cache: Any, out: Any, threads: int) -> None:
    """Each row of `queries` starts with the query heads, and may go on with anything."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _work(pointer(counter), plan, queries, cache, out)
