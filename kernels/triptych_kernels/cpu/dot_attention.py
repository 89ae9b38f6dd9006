"""The tasks of a tower's attention on rounded operands, for one run of tokens: two `NativeOp`s.

Both products are transposed, so that each lane of a register is a query, and neither the softmax nor the rounding of
its weights crosses lanes. Keys, and the columns of the values, are thus the rows of `dot_tiles`. The first operation
rounds them, CHUNK tokens at a time. The second takes SPAN queries through the chunks, with a running softmax.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from triptych_kernels.cpu.dot_columns import round_columns
from triptych_kernels.cpu.dot_rows import round_row
from triptych_kernels.cpu.dot_tiles import GROUP_INPUTS, ROW_WORDS, dot_tile
from triptych_kernels.cpu.dots import Dot
from triptych_kernels.cpu.simd import (
    LANES,
    Pointer,
    at,
    ceil_div,
    exp2,
    floats_at,
    fma,
    load,
    maximum,
    scratch,
    splat,
    store,
)
from triptych_kernels.cpu.target import STRIP, TILE_ROWS, helper
from triptych_kernels.cpu.weight_tiles import SPAN

CHUNK = 192  # Whole tiles, and whole groups.
MOST_DIM = 128

_FIELDS = ("rounded", "mean_keys", "heads", "kv_heads", "dim", "stride", "padding", "key_words", "block_words")
RUN = np.dtype([(name, np.int64) for name in _FIELDS] + [("scale_log2", np.float64)])
"""The first two are addresses. `stride` is that of the rows that have the queries and the keys.

`rounded` has a block for each KV head and chunk: the tiles of its keys, and then those of its values' columns.
"""

_NO_PEAK = -1e30
_STRIP_WORDS = CHUNK // 2 * STRIP  # Enough for either type.
_STRIPS_WORDS = 2 * _STRIP_WORDS
_SCORE_FLOATS = CHUNK * SPAN
_MIXED_FLOATS = MOST_DIM * SPAN
_TILE_FLOATS = TILE_ROWS * SPAN
_COLUMN_STRIDE = CHUNK + LANES
_COLUMN_FLOATS = MOST_DIM * _COLUMN_STRIDE

Task = Callable[[int, Any, Pointer, Pointer, Pointer, int, int], None]


def tile_words(dot: Dot, rows: int, inputs: int) -> int:
    """What a matrix takes as tiles of rounded rows."""
    return -(-rows // TILE_ROWS) * TILE_ROWS * -(-inputs // GROUP_INPUTS[dot.rounding]) * ROW_WORDS[dot.rounding]


@functools.cache
def round_task(dot: Dot) -> Task:
    """A task is one KV head's chunk. Keys lose their mean, which may be large and changes no softmax."""
    feature = dot.feature
    group_inputs = GROUP_INPUTS[dot.rounding]
    row_words = ROW_WORDS[dot.rounding]
    group_words = TILE_ROWS * row_words

    def task(task: int, run: Any, rows: Pointer, qkv: Pointer, _: Pointer, tokens: int, add: int) -> None:
        dim = run.dim
        head, chunk = divmod(task, ceil_div(tokens, CHUNK))
        length = min(CHUNK, tokens - chunk * CHUNK)
        block = at(floats_at(run.rounded), task * run.block_words)
        mean = at(floats_at(run.mean_keys), head * dim)
        centred = scratch(MOST_DIM)
        columns = scratch(_COLUMN_FLOATS)
        for row in range(length):
            token = chunk * CHUNK + row
            key = at(rows, token * run.stride + (run.heads + head) * dim)
            value = at(qkv, (token * (run.heads + 2 * run.kv_heads) + run.heads + run.kv_heads + head) * dim)
            for i in range(dim):
                columns[i * _COLUMN_STRIDE + row] = value[i]
            for i in range(dim):
                centred[i] = key[i] - mean[i]
            tile = at(block, row // TILE_ROWS * ceil_div(dim, group_inputs) * group_words)
            round_row(feature, group_inputs, centred, dim, at(tile, row % TILE_ROWS * row_words), group_words)
        for row in range(dim):
            tile = at(block, run.key_words + row // TILE_ROWS * ceil_div(length, group_inputs) * group_words)
            column = at(columns, row * _COLUMN_STRIDE)
            round_row(feature, group_inputs, column, length, at(tile, row % TILE_ROWS * row_words), group_words)

    task.__qualname__ = f"round_task_{feature}"  # numba names the code, and its files, after this.
    return task


@helper
def _fill(floats: Pointer, first: int, end: int, value: float) -> None:
    for i in range(first, end, LANES):
        store(floats, i, splat(value))


@helper
def _softmax_step(scores: Pointer, keys: int, peaks: Pointer, totals: Pointer, fades: Pointer) -> None:
    """Turns scores of [keys, SPAN] into weights. `fades` get the factors for what the queries have mixed so far."""
    for query in range(0, SPAN, LANES):
        peak = load(peaks, query)
        for key in range(keys):
            peak = maximum(peak, load(scores, key * SPAN + query))
        fade = exp2(load(peaks, query) - peak)
        total = load(totals, query) * fade
        for key in range(keys):
            weights = exp2(load(scores, key * SPAN + query) - peak)
            store(scores, key * SPAN + query, weights)
            total = total + weights
        store(peaks, query, peak)
        store(totals, query, total)
        store(fades, query, fade)


@functools.cache
def attend_task(dot: Dot) -> Task:
    """A task is SPAN queries of one head."""
    feature = dot.feature
    group_inputs = GROUP_INPUTS[dot.rounding]
    row_words = ROW_WORDS[dot.rounding]

    def task(task: int, run: Any, rows: Pointer, _: Pointer, out: Pointer, tokens: int, add: int) -> None:
        dim = run.dim
        head, part = divmod(task, ceil_div(tokens, SPAN))
        first = part * SPAN
        count = min(SPAN, tokens - first)
        groups = ceil_div(dim, group_inputs)
        scores = scratch(_SCORE_FLOATS)
        queries = scratch(_STRIPS_WORDS)
        _fill(scores, 0, groups * group_inputs * SPAN, 0.0)
        for query in range(count):
            source = at(rows, (first + query) * run.stride + head * dim)
            for i in range(dim):
                scores[i * SPAN + query] = source[i] * np.float32(run.scale_log2)
        round_columns(feature, scores, groups, queries, _STRIP_WORDS)

        weights = scratch(_STRIPS_WORDS)
        sums = scratch(_TILE_FLOATS)
        mixed = scratch(_MIXED_FLOATS)
        peaks = scratch(SPAN)
        totals = scratch(SPAN)
        fades = scratch(SPAN)
        _fill(mixed, 0, dim * SPAN, 0.0)
        _fill(peaks, 0, SPAN, _NO_PEAK)
        _fill(totals, 0, SPAN, 0.0)
        chunks = ceil_div(tokens, CHUNK)
        unpadded = tokens - run.padding
        for chunk in range(chunks):
            length = min(CHUNK, tokens - chunk * CHUNK)
            block = at(floats_at(run.rounded), (head * run.kv_heads // run.heads * chunks + chunk) * run.block_words)
            for row in range(0, length, TILE_ROWS):
                keys = at(block, row * groups * row_words)
                height = min(TILE_ROWS, length - row)
                dot_tile(feature, height, 2, at(scores, row * SPAN), keys, groups, queries, _STRIP_WORDS, keys, 0)
            for query in range(max(0, unpadded - first), count):
                for key in range(max(0, unpadded - chunk * CHUNK), length):
                    scores[key * SPAN + query] = -np.inf
            _softmax_step(scores, length, peaks, totals, fades)
            key_groups = ceil_div(length, group_inputs)
            _fill(scores, length * SPAN, key_groups * group_inputs * SPAN, 0.0)
            round_columns(feature, scores, key_groups, weights, _STRIP_WORDS)
            for row in range(0, dim, TILE_ROWS):
                values = at(block, run.key_words + row * key_groups * row_words)
                height = min(TILE_ROWS, dim - row)
                dot_tile(feature, height, 2, sums, values, key_groups, weights, _STRIP_WORDS, values, 0)
                mix = at(mixed, row * SPAN)
                for i in range(0, height * SPAN, LANES):
                    store(mix, i, fma(load(mix, i), load(fades, i % SPAN), load(sums, i)))

        for query in range(count):
            target = at(out, ((first + query) * run.heads + head) * dim)
            share = np.float32(1) / totals[query]
            for i in range(dim):
                target[i] = mixed[i * SPAN + query] * share

    task.__qualname__ = f"attend_task_{feature}"
    return task
