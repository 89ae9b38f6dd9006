"""Matmuls on weights that stay in the checkpoint's own 16 bits, with bias and activation fused.

Decoding is bound by the bytes of weight read, so widening them only as they are used doubles its speed.
A weight is stored in strips, which one thread reads front to back. Threads share it out in panels of 32 outputs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import from_dtype, prange, types
from numpy.typing import DTypeLike

from triptych_kernels.cpu.simd import (
    FLOAT_POINTER,
    LANES,
    Pointer,
    Vector,
    at,
    call,
    ceil_div,
    exp2,
    floats_at,
    fma,
    load,
    maximum,
    pointer,
    scratch,
    splat,
    store,
)
from triptych_kernels.cpu.target import IS_ZEN, STRIP, TILE_ROWS, TILE_VECTORS, helper, kernel, native
from triptych_kernels.cpu.tasks import count
from triptych_kernels.cpu.tile import expect
from triptych_kernels.cpu.weight_tiles import (
    PAIRED_ROWS,
    ROW_STRIPS,
    SPAN,
    UNROLL,
    resumed_tile,
    row_tile,
    weight_tile,
    widen,
)

PANEL = 2 * LANES
NONE, GELU, GELU_TANH, QUICK_GELU, SWIGLU, GEGLU = range(6)  # The gated ones come last.

_FIELDS = (
    "task_function",
    "weight",
    "groups",
    "bias",
    "inputs",
    "outputs",
    "panels",
    "strip_size",
    "activation",
    "term",
)
MATMUL = np.dtype([(name, np.int64) for name in _FIELDS])
"""A packed weight as kernels see it. The first four are addresses, and a strip's size is in elements.

Only a quantized weight has `groups`, a record of `code_tiles.GROUPS`.
`term` is zero, or the address of one call's adapter term: a row for each of x, with the weight's outputs unpacked.
"""

_BLOCK_FLOATS = 64 * 1024  # A block of input rows stays in L2 while the strips pass by.
_FEWEST_TILES, _MOST_TILES = 8, 24  # In a block.
SUM_FLOATS = _MOST_TILES * TILE_ROWS * SPAN
_WIDE_DEPTH = 96  # So many widened lines of two strips stay in L1.
_WIDE_FLOATS = _WIDE_DEPTH * SPAN
_WIDENS = not IS_ZEN  # Zen widens in its registers for nothing, on pipes that do not multiply.
_WIDENING_TILES = 6  # Fewer tiles widen float weights in their registers.
_AHEAD = 48 * STRIP  # How many elements ahead of itself a lone tile prefetches.
_SHORT_ROWS = 2  # So few only wait for memory. Zen 3, unlike Zen 5, is then slowed by a prefetch beyond 1 KiB.
_SHORT_AHEAD = 256 if IS_ZEN and TILE_VECTORS == 1 else _AHEAD
_ROW_SPAN = ROW_STRIPS * STRIP
_LOG2_E = math.log2(math.e)
_GELU_LINEAR = -2 * math.sqrt(2 / math.pi) * _LOG2_E
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@helper
def _gelu(x: Vector) -> Vector:
    """By Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is about float32's rounding."""
    size = maximum(x, 0.0 - x)
    t = 1.0 / fma(size, 0.3275911 / math.sqrt(2), 1.0)
    series = t * fma(t, fma(t, fma(t, fma(t, 1.061405429, -1.453152027), 1.421413741), -0.284496736), 0.254829592)
    return fma(size * -0.5, series * exp2(x * x * (-0.5 * _LOG2_E)), maximum(x, 0.0))


@helper
def _activate(x: Vector, activation: int) -> Vector:
    if activation == GELU:
        return _gelu(x)
    slope = fma(x * x, _GELU_CUBIC, _GELU_LINEAR) if activation == GELU_TANH else splat(-1.702 * _LOG2_E)
    return x / (1.0 + exp2(x * slope))


@helper
def _write(out: Pointer, columns_left: int, values: Vector, add: bool) -> None:
    if columns_left >= LANES:
        store(out, 0, values + load(out, 0) if add else values)
        return
    lanes = scratch(LANES)
    store(lanes, 0, values)
    for lane in range(columns_left):
        out[lane] = lanes[lane] + out[lane] if add else lanes[lane]


@helper
def _add_columns(sums: Pointer, values: Pointer, columns_left: int) -> None:
    if columns_left >= LANES:
        store(sums, 0, load(sums, 0) + load(values, 0))
        return
    for lane in range(columns_left):
        sums[lane] += values[lane]


@helper
def _add_term(sums: Pointer, start: int, rows: int, panel: int, matmul: Any) -> None:
    """Adds the adapter term to one panel's sums, which are those of the rows from `start`."""
    outputs = matmul.outputs
    gated = matmul.activation >= SWIGLU
    column = panel * (LANES if gated else PANEL)
    for row in range(rows):
        term = at(floats_at(matmul.term), (start + row) * (2 * outputs if gated else outputs) + column)
        _add_columns(at(sums, row * SPAN), term, outputs - column)
        high = at(term, outputs if gated else LANES)
        _add_columns(at(sums, row * SPAN + LANES), high, outputs - column - (0 if gated else LANES))


@helper
def _finish_panel(sums: Pointer, rows: int, panel: int, matmul: Any, out: Pointer, add: bool) -> None:
    """Takes one panel's sums through bias and activation to their place in `out`."""
    bias = floats_at(matmul.bias)
    activation = matmul.activation
    outputs = matmul.outputs
    for row in range(rows):
        low = load(sums, row * SPAN) + load(bias, panel * PANEL)
        high = load(sums, row * SPAN + LANES) + load(bias, panel * PANEL + LANES)
        if activation >= SWIGLU:  # The panel is 16 gates, then their 16 ups.
            gate = low / (1.0 + exp2(low * -_LOG2_E)) if activation == SWIGLU else _activate(low, GELU_TANH)
            _write(at(out, row * outputs + panel * LANES), outputs - panel * LANES, gate * high, add)
            continue
        if activation != NONE:
            low, high = _activate(low, activation), _activate(high, activation)
        column = panel * PANEL
        _write(at(out, row * outputs + column), outputs - column, low, add)
        _write(at(out, row * outputs + column + LANES), outputs - column - LANES, high, add)


@helper
def finish(sums: Pointer, start: int, rows: int, column: int, width: int, matmul: Any, out: Pointer, add: int) -> None:
    """Writes the results of `rows` from `start`, whose sums are those of the panels from `column`."""
    for i in range(0, width, PANEL):
        panel = (column + i) // PANEL
        if matmul.term:
            _add_term(at(sums, i), start, rows, panel, matmul)
        _finish_panel(at(sums, i), rows, panel, matmul, at(out, start * matmul.outputs), add != 0)


@helper
def _tile(tile: int, rows: int) -> tuple[int, int]:
    """Its first row and its height. A few tiles are of even height, unless the rows left over fill a short one well."""
    tiles = ceil_div(rows, TILE_ROWS)
    if tiles > TILE_ROWS or (TILE_VECTORS == 1 and 0 < rows % TILE_ROWS <= PAIRED_ROWS):
        return tile * TILE_ROWS, min(TILE_ROWS, rows - tile * TILE_ROWS)
    start = tile * rows // tiles
    return start, (tile + 1) * rows // tiles - start


@helper
def _shape(height: int, tiles: int, depth: int) -> int:
    """What `weight_tile` takes as the height. Several tiles are unrolled, as each prefetches less."""
    return height + TILE_ROWS if tiles > 1 and height >= UNROLL and depth % UNROLL == 0 else height


@helper
def _sum_widened(
    sums: Pointer, x: Pointer, rows: int, inputs: int, lines: Pointer, strips: int, strip_size: int, last: bool
) -> None:
    """Widens some lines into L1 once for all tiles, which share the prefetching of the next ones."""
    clear(sums, rows)
    wide = scratch(_WIDE_FLOATS)
    tiles = ceil_div(rows, TILE_ROWS)
    pace = ceil_div(STRIP, tiles)
    for first in range(0, inputs, _WIDE_DEPTH):
        depth = min(_WIDE_DEPTH, inputs - first)
        ahead = (first + _WIDE_DEPTH) * STRIP
        wanted = at(lines, 2 * strip_size if ahead >= strip_size and not last else ahead)
        for strip in range(strips):
            widen(at(lines, strip * strip_size + first * STRIP), depth, at(wide, strip * _WIDE_DEPTH * STRIP))
        for tile in range(tiles):
            start, height = _tile(tile, rows)
            resumed_tile(
                _shape(height, tiles, depth), strips, at(sums, start * SPAN), at(x, start * inputs + first), inputs,
                depth, wide, _WIDE_DEPTH * STRIP, at(wanted, tile * pace * depth), strip_size, pace,
            )  # fmt: skip


@helper
def clear(sums: Pointer, rows: int) -> None:
    for i in range(0, rows * SPAN, LANES):
        store(sums, i, splat(0.0))


@helper
def _expect_results(start: int, rows: int, column: int, width: int, matmul: Any, out: Pointer) -> None:
    """Prefetches the places that `finish` will write. They lie a row apart, which no processor foresees."""
    shift = 1 if matmul.activation >= SWIGLU else 0
    for row in range(start, start + rows):
        for i in range(column >> shift, (column + width) >> shift, LANES):
            expect(out, row * matmul.outputs + i)


@helper
def _multiply_span(
    sums: Pointer, x: Pointer, first_row: int, rows: int, column: int, width: int, matmul: Any, lines: Pointer,
    out: Pointer, add: int, last: bool,
) -> None:  # fmt: skip
    """The results of some rows for one or two strips. `last` says that this thread will not read the next two.

    A lone tile prefetches just ahead of itself. Of several, each prefetches its share of the next strips.
    """
    inputs = matmul.inputs
    strip_size = matmul.strip_size
    tiles = ceil_div(rows, TILE_ROWS)
    if _WIDENS and tiles >= _WIDENING_TILES:
        _sum_widened(sums, at(x, first_row * inputs), rows, inputs, lines, width // STRIP, strip_size, last)
        finish(sums, first_row, rows, column, width, matmul, out, add)
        return
    pace = ceil_div(STRIP, tiles)
    lone_ahead = _SHORT_AHEAD if rows <= _SHORT_ROWS else _AHEAD
    for tile in range(tiles):
        start, height = _tile(tile, rows)
        ahead = lone_ahead if tiles == 1 else 0 if last else 2 * strip_size + tile * pace * inputs
        _expect_results(first_row + start, height, column, width, matmul, out)
        weight_tile(
            _shape(height, tiles, inputs), width // STRIP, sums, at(x, (first_row + start) * inputs), inputs, inputs,
            lines, strip_size, at(lines, ahead), strip_size, pace,
        )  # fmt: skip
        finish(sums, first_row + start, height, column, width, matmul, out, add)


@helper
def _blocks(matmul: Any, rows: int) -> int:
    tiles = min(_MOST_TILES, max(_FEWEST_TILES, _BLOCK_FLOATS // (matmul.inputs * TILE_ROWS)))
    return ceil_div(rows, tiles * TILE_ROWS)


@helper
def task_count(matmul: Any, rows: int, threads: int) -> int:
    """A task is a block of rows by a run of panels."""
    return _blocks(matmul, rows) * min(matmul.panels, threads)


@helper
def share_of(task: int, matmul: Any, rows: int, threads: int) -> tuple[int, int, int, int]:
    """A task's first row, its height, its first column and the end of its columns."""
    blocks = _blocks(matmul, rows)
    runs = min(matmul.panels, threads)
    tiles = ceil_div(rows, TILE_ROWS)
    block, run = task % blocks, task // blocks
    start = block * tiles // blocks * TILE_ROWS
    height = min(rows, (block + 1) * tiles // blocks * TILE_ROWS) - start
    unit = SPAN if blocks > 1 else PANEL  # Among many tasks, whole tiles beat equal shares.
    units = ceil_div(matmul.panels * PANEL, unit)
    return start, height, run * units // runs * unit, min((run + 1) * units // runs * unit, matmul.panels * PANEL)


def task_function(task: Callable[..., None], weight_type: DTypeLike) -> int:
    """The address of the code of `task`, for weights stored as this type. The first call compiles it."""
    weight = types.CPointer(from_dtype(np.dtype(weight_type)))
    number = types.int64
    arguments = number, from_dtype(MATMUL), weight, FLOAT_POINTER, number, FLOAT_POINTER, number, number
    return native(task, *arguments).address


@helper
def run_task(task: int, matmul: Any, x: Pointer, rows: int, out: Pointer, add: int, threads: int) -> None:
    call(matmul.task_function, (task, matmul, floats_at(matmul.weight), x, rows, out, add, threads))


def float_task(
    task: int, matmul: Any, weight: Pointer, x: Pointer, rows: int, out: Pointer, add: int, threads: int
) -> None:
    sums = scratch(SUM_FLOATS)
    start, height, first, end = share_of(task, matmul, rows, threads)
    while height == 1 and end - first >= _ROW_SPAN:
        lines = at(weight, first // STRIP * matmul.strip_size)
        row_tile(
            1, ROW_STRIPS, sums, at(x, start * matmul.inputs), matmul.inputs, matmul.inputs,
            lines, matmul.strip_size, at(lines, _SHORT_AHEAD), matmul.strip_size, STRIP,
        )  # fmt: skip
        finish(sums, start, 1, first, _ROW_SPAN, matmul, out, add)
        first += _ROW_SPAN
    for column in range(first, end, SPAN):
        width = min(SPAN, end - column)
        lines = at(weight, column // STRIP * matmul.strip_size)
        _multiply_span(sums, x, start, height, column, width, matmul, lines, out, add, column + SPAN >= end)


@helper
def _work(counter: Pointer, matmul: Any, x: Any, out: Any, add: int, threads: int) -> None:
    task = count(counter)
    tasks = task_count(matmul[0], len(x), threads)
    while task < tasks:
        run_task(task, matmul[0], pointer(x), len(x), pointer(out), add, threads)
        task = count(counter)


@kernel
def multiply(matmul: Any, x: Any, out: Any, add: int, threads: int) -> None:
    """out (+)= activation(x @ weight + term + bias)."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _work(pointer(counter), matmul, x, out, add, threads)
