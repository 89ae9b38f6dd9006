"""The tasks of a matmul that rounds its inputs. Only a service that is asked for that compiles them."""

import functools
from typing import Any

import numpy as np

from triptych_kernels.cpu.dot_rows import round_row
from triptych_kernels.cpu.dot_tiles import GROUP_INPUTS, ROW_WORDS, dot_row_tile, dot_tile
from triptych_kernels.cpu.dots import Dot
from triptych_kernels.cpu.matmul import PANEL, finish, task_count, task_function
from triptych_kernels.cpu.runtime import allocate, free
from triptych_kernels.cpu.simd import Pointer, at, ceil_div, scratch
from triptych_kernels.cpu.target import STRIP, TILE_ROWS, helper
from triptych_kernels.cpu.weight_tiles import ROW_STRIPS, SPAN

_FEWEST_TILES = 4  # For which a task reads a weight, where the rows could be cut finer.
_SUM_FLOATS = TILE_ROWS * SPAN
_ROW_SPAN = ROW_STRIPS * STRIP
_AHEAD = 16 * STRIP  # How many words ahead of itself a lone tile prefetches.


@helper
def _share_of(task: int, matmul: Any, rows: int, threads: int) -> tuple[int, int, int, int]:
    """As `matmul.share_of`. Each task rounds its own rows, so rows are cut before columns are."""
    tiles = ceil_div(rows, TILE_ROWS)
    tasks = task_count(matmul, rows, threads)
    fewest_blocks = task_count(matmul, rows, 1)
    blocks = max(fewest_blocks, min(tasks, tiles // _FEWEST_TILES))
    while tasks % blocks:
        blocks -= 1
    runs = tasks // blocks
    block, run = task % blocks, task // blocks
    start = block * tiles // blocks * TILE_ROWS
    height = min(rows, (block + 1) * tiles // blocks * TILE_ROWS) - start
    return start, height, run * matmul.panels // runs * PANEL, (run + 1) * matmul.panels // runs * PANEL


@functools.cache
def dot_task_function(dot: Dot) -> int:
    """The address of the code that runs a task with this instruction. The first call compiles it."""
    feature = dot.feature
    group_inputs = GROUP_INPUTS[dot.rounding]
    row_words = ROW_WORDS[dot.rounding]

    def task(
        task: int, matmul: Any, weight: Pointer, x: Pointer, rows: int, out: Pointer, add: int, threads: int
    ) -> None:
        start, height, column, end = _share_of(task, matmul, rows, threads)
        if column == end:
            return
        inputs = matmul.inputs
        strip_size = matmul.strip_size
        groups = ceil_div(inputs, group_inputs)
        tiles = ceil_div(height, TILE_ROWS)
        tile_words = groups * TILE_ROWS * row_words
        a = allocate(tiles * tile_words)
        for row in range(height):
            words = at(a, row // TILE_ROWS * tile_words + row % TILE_ROWS * row_words)
            round_row(feature, group_inputs, at(x, (start + row) * inputs), inputs, words, TILE_ROWS * row_words)

        sums = scratch(_SUM_FLOATS)
        pace = ceil_div(STRIP, tiles)
        while column < end:
            lines = at(weight, column // STRIP * strip_size)
            width = _ROW_SPAN if height == 1 and end - column >= _ROW_SPAN else min(SPAN, end - column)
            for tile in range(tiles):  # Of several, each prefetches its share of the next strips.
                first = tile * TILE_ROWS
                tile_rows = min(TILE_ROWS, height - first)
                ahead = at(lines, _AHEAD if tiles == 1 else 2 * strip_size + tile * pace * (strip_size // STRIP))
                words = at(a, tile * tile_words)
                if width > SPAN:
                    dot_row_tile(feature, 1, ROW_STRIPS, sums, words, groups, lines, strip_size, ahead, pace)
                else:
                    dot_tile(feature, tile_rows, width // STRIP, sums, words, groups, lines, strip_size, ahead, pace)
                finish(sums, start + first, tile_rows, column, width, matmul, out, add)
            column += width
        free(a)

    task.__qualname__ = f"dot_task_{feature}"  # numba names the code, and its files, after this.
    return task_function(task, np.int32)
