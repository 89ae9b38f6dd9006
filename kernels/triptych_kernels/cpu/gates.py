"""Sigmoid gates, and vectors at the end of a row that may not fill them."""

import math
from typing import Any

from numba import prange

from triptych_kernels.cpu.simd import LANES, Pointer, Vector, at, exp2, load, pointer, scratch, splat, store
from triptych_kernels.cpu.target import helper, kernel

_LOG2_E = math.log2(math.e)


@helper
def load_some(base: Pointer, offset: int, available: int) -> Vector:
    """Reads at most `available` floats. The other lanes are zero."""
    if available >= LANES:
        return load(base, offset)
    lanes = scratch(LANES)
    store(lanes, 0, splat(0.0))
    for lane in range(available):
        lanes[lane] = base[offset + lane]
    return load(lanes, 0)


@helper
def store_some(base: Pointer, offset: int, available: int, vector: Vector) -> None:
    """Writes at most `available` floats."""
    if available >= LANES:
        store(base, offset, vector)
        return
    lanes = scratch(LANES)
    store(lanes, 0, vector)
    for lane in range(available):
        base[offset + lane] = lanes[lane]


@helper
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -_LOG2_E))


@helper
def gate_token(token: int, x: Pointer, width: int, gates: Pointer, gates_width: int) -> None:
    """Multiplies a token's activations by the sigmoids of its gates, or all by that of its only gate."""
    row = at(x, token * width)
    own = at(gates, token * gates_width)
    for i in range(0, width, LANES):
        gate = splat(own[0]) if gates_width == 1 else load_some(own, i, width - i)
        store_some(row, i, width - i, load_some(row, i, width - i) * sigmoid(gate))


@kernel
def sigmoid_gate(x: Any, gates: Any) -> None:
    for token in prange(len(x)):
        gate_token(token, pointer(x), x.shape[1], pointer(gates), gates.shape[1])
