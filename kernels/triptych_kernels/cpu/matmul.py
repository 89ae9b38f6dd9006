"""Matrix products on weights that stay in the checkpoint's own 16 bits, with bias and activation fused.

Decoding is bound by the bytes of weight read, so not widening them doubles its speed and loses nothing.
A weight is stored as [panels, 2, inputs, 16]: a panel is 32 outputs, which one thread reads front to back.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from triptych_kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    at,
    ceil_div,
    claim,
    exp2,
    fma,
    load,
    maximum,
    pointer,
    scratch,
    splat,
    store,
)
from triptych_kernels.cpu.target import TILE_ROWS, helper, kernel
from triptych_kernels.cpu.tile import weight_tile

PANEL = 2 * LANES
NONE, GELU, GELU_TANH, QUICK_GELU, SWIGLU = range(5)

_TILE_FLOATS = TILE_ROWS * PANEL
_BLOCK_FLOATS = 64 * 1024  # A block of input rows stays in L2 while the panels pass by.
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
def _finish(
    sums: Pointer, rows: int, panel: int, bias: Pointer, activation: int, out: Pointer, outputs: int, add: bool
) -> None:
    """Takes one tile's sums through bias and activation to their place in `out`."""
    for row in range(rows):
        low = load(sums, row * PANEL) + load(bias, panel * PANEL)
        high = load(sums, row * PANEL + LANES) + load(bias, panel * PANEL + LANES)
        if activation == SWIGLU:  # The panel is 16 gates, then their 16 ups.
            gated = low / (1.0 + exp2(low * -_LOG2_E)) * high
            _write(at(out, row * outputs + panel * LANES), outputs - panel * LANES, gated, add)
            continue
        if activation != NONE:
            low, high = _activate(low, activation), _activate(high, activation)
        column = panel * PANEL
        _write(at(out, row * outputs + column), outputs - column, low, add)
        _write(at(out, row * outputs + column + LANES), outputs - column - LANES, high, add)


@helper
def _work(
    counter: Pointer,
    threads: int,
    x: Pointer,
    rows: int,
    inputs: int,
    weight: Pointer,
    panels: int,
    bias: Pointer,
    activation: int,
    out: Pointer,
    outputs: int,
    add: bool,
) -> None:
    """One thread's loop. A task is a block of rows by a run of panels."""
    sums = scratch(_TILE_FLOATS)
    all_tiles = ceil_div(rows, TILE_ROWS)
    blocks = ceil_div(all_tiles, max(4, _BLOCK_FLOATS // (inputs * TILE_ROWS)))
    runs = min(panels, threads)
    while True:
        task = claim(counter)
        if task >= blocks * runs:
            return
        block, run = task % blocks, task // blocks
        first_tile = block * all_tiles // blocks
        tiles = (block + 1) * all_tiles // blocks - first_tile
        pace = ceil_div(LANES, tiles)  # Each tile prefetches its share of the next panel.
        for panel in range(run * panels // runs, (run + 1) * panels // runs):
            current = at(weight, panel * inputs * PANEL)
            for tile in range(tiles):
                start = (first_tile + tile) * rows // all_tiles  # Tiles of even height.
                height = (first_tile + tile + 1) * rows // all_tiles - start
                ahead = at(current, inputs * (PANEL + 2 * tile * pace))
                weight_tile(height, sums, at(x, start * inputs), inputs, current, ahead, pace)
                _finish(sums, height, panel, bias, activation, at(out, start * outputs), outputs, add)


@kernel
def multiply(x: Any, weight: Any, bias: Any, activation: int, out: Any, add: bool, threads: int) -> None:
    """out (+)= activation(x @ weight + bias)."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    rows, inputs = x.shape
    for _ in prange(threads):
        _work(
            pointer(counter), threads, pointer(x), rows, inputs, pointer(weight), weight.shape[0],
            pointer(bias), activation, pointer(out), out.shape[1], add,
        )  # fmt: skip
