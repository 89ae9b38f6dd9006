"""RMSNorm and LayerNorm, each in one visit to a token's activations."""

import math
from typing import Any

from numba import prange

from triptych_kernels.cpu.simd import LANES, Pointer, at, fma, lane_sum, load, pointer, splat, store
from triptych_kernels.cpu.target import helper, kernel

_THREADED_ROWS = 32  # Below this, waking the other threads costs more than the work.


@helper
def normalize_vector(
    x: Pointer, size: int, weight: Pointer, bias: Pointer, center: bool, eps: float, out: Pointer
) -> None:
    whole = size - size % LANES
    mean = 0.0
    if center:
        sums = splat(0.0)
        for i in range(0, whole, LANES):
            sums = sums + load(x, i)
        mean += lane_sum(sums)
        for i in range(whole, size):
            mean += x[i]
        mean /= size
    sums = splat(0.0)
    for i in range(0, whole, LANES):
        centered = load(x, i) - mean
        sums = fma(centered, centered, sums)
    squares = 0.0 + lane_sum(sums)
    for i in range(whole, size):
        squares += (x[i] - mean) ** 2
    scale = 1 / math.sqrt(squares / size + eps)
    for i in range(0, whole, LANES):
        scaled = (load(x, i) - mean) * scale * load(weight, i)
        store(out, i, scaled + load(bias, i) if center else scaled)
    for i in range(whole, size):
        out[i] = (x[i] - mean) * scale * weight[i] + (bias[i] if center else 0.0)


@kernel
def normalize(x: Any, weight: Any, bias: Any, center: bool, eps: float, out: Any) -> None:
    """LayerNorm if `center`, otherwise RMSNorm, which does not read `bias`."""
    rows, size = x.shape
    if rows < _THREADED_ROWS:
        for row in range(rows):
            source = at(pointer(x), row * size)
            target = at(pointer(out), row * size)
            normalize_vector(source, size, pointer(weight), pointer(bias), center, eps, target)
    else:
        for row in prange(rows):
            source = at(pointer(x), row * size)
            target = at(pointer(out), row * size)
            normalize_vector(source, size, pointer(weight), pointer(bias), center, eps, target)


@kernel
def normalize_heads(x: Any, weights: Any, eps: float) -> None:
    """RMSNorm in place, of one head of each row for each row of `weights`."""
    heads, dim = weights.shape
    for row in prange(len(x)):
        for head in range(heads):
            home = at(pointer(x), row * x.shape[1] + head * dim)
            weight = at(pointer(weights), head * dim)
            normalize_vector(home, dim, weight, weight, False, eps, home)
