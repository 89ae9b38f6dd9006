"""The tasks of a matmul on a quantized weight. Only a model that has one compiles them."""

from typing import Any

from triptych_kernels.cpu.code_tiles import WIDE_DEPTH, code_tile, groups_at, prepare, row_tile, wide_tile, widen
from triptych_kernels.cpu.matmul import SUM_FLOATS, clear, finish, share_of
from triptych_kernels.cpu.runtime import allocate, free, honour_subnormals, restore_mode
from triptych_kernels.cpu.simd import LANES, Pointer, at, ceil_div, floats_at, ints_at, load, scratch, store
from triptych_kernels.cpu.target import STRIP, TILE_ROWS, helper
from triptych_kernels.cpu.weight_tiles import SPAN

_WIDE_FLOATS = WIDE_DEPTH * SPAN


@helper
def _prepare_row(weight: Pointer, groups: Any, x: Pointer, inputs: int, row: Pointer) -> None:
    if groups.order:
        order = ints_at(groups.order)
        for column in range(groups.columns):
            row[column] = x[order[column]] if order[column] < inputs else 0
        x = row
    starts = ints_at(groups.starts)
    for segment in range(groups.segments):
        start = starts[segment]
        row[groups.columns + segment] = prepare(weight, at(x, start), starts[segment + 1] - start, at(row, start))


@helper
def _tile(tile: int, rows: int) -> tuple[int, int]:
    """Its first row and its height."""
    tiles = ceil_div(rows, TILE_ROWS)
    start = tile * rows // tiles
    return start, (tile + 1) * rows // tiles - start


@helper
def _sum_widened(sums: Pointer, a: Pointer, rows: int, groups: Any, weight: Pointer, strip: int, strips: int) -> None:
    """Widens as many segments as fit into L1, once for all tiles."""
    wide = scratch(_WIDE_FLOATS)
    starts = ints_at(groups.starts)
    first = 0
    while first < groups.segments:
        end = first + 1
        while end < groups.segments and starts[end + 1] - starts[first] <= WIDE_DEPTH:
            end += 1
        for i in range(strips):
            line = (strip + i) * groups.columns + starts[first]
            widen(weight, line, starts[end] - starts[first], at(wide, i * WIDE_DEPTH * STRIP))
        for tile in range(ceil_div(rows, TILE_ROWS)):
            start, height = _tile(tile, rows)
            tile_a = at(a, start * (groups.columns + groups.segments))
            wide_tile(height, strips, at(sums, start * SPAN), tile_a, groups, weight, strip, first, end, wide)
        first = end


@helper
def _sum(sums: Pointer, a: Pointer, rows: int, groups: Any, weight: Pointer, strip: int, strips: int) -> None:
    """sums[rows, SPAN] += a @ some strips."""
    tiles = ceil_div(rows, TILE_ROWS)
    if strips * STRIP > SPAN:
        row_tile(rows, strips, sums, a, groups, weight, strip, 0, groups.segments, sums)
    elif tiles > groups.most_reading_tiles:
        _sum_widened(sums, a, rows, groups, weight, strip, strips)
    else:
        for tile in range(tiles):
            start, height = _tile(tile, rows)
            tile_a = at(a, start * (groups.columns + groups.segments))
            code_tile(height, strips, at(sums, start * SPAN), tile_a, groups, weight, strip, 0, groups.segments, sums)


def task(task: int, matmul: Any, weight: Pointer, x: Pointer, rows: int, out: Pointer, add: int, threads: int) -> None:
    groups = groups_at(matmul.groups, 0)
    start, height, column, end = share_of(task, matmul, rows, threads)
    mode = honour_subnormals()
    row_floats = groups.columns + groups.segments
    a = allocate(height * row_floats)
    for row in range(height):
        _prepare_row(weight, groups, at(x, (start + row) * matmul.inputs), matmul.inputs, at(a, row * row_floats))
    sums = scratch(SUM_FLOATS)
    while column < end:
        width = 2 * SPAN if height == 1 and end - column >= 2 * SPAN else min(SPAN, end - column)
        clear(sums, max(height, 2))  # A lone row may be two spans wide.
        _sum(sums, a, height, groups, weight, column // STRIP, width // STRIP)
        for i in range(0, width, LANES):
            factors = load(floats_at(groups.factors), column + i)
            for row in range(height):
                store(sums, row * SPAN + i, load(sums, row * SPAN + i) * factors)
        finish(sums, start, height, column, width, matmul, out, add)
        column += width
    free(a)
    restore_mode(mode)
