"""Gated DeltaNet. A task takes one key head of one sequence from the projections to the gated norm.

A matrix is stored in strips of 16 columns, which the delta rule updates independently. Tokens go in chunks, and a strip
stays in the L1 cache while a chunk passes over it. That takes no more arithmetic than the WY form, and each token's is
the same wherever its chunk starts. So a decode is a chunk of one token, and no split of a prompt changes a bit.
"""

import functools
import math
from typing import Any

import numpy as np
from numba import from_dtype, prange, types

from triptych_kernels.cpu.gates import load_some, sigmoid, store_some
from triptych_kernels.cpu.runtime import allocate, free
from triptych_kernels.cpu.simd import (
    FLOAT_POINTER,
    LANES,
    Pointer,
    Vector,
    at,
    call,
    ceil_div,
    floats_at,
    fma,
    ints_at,
    lane_sum,
    load,
    pointer,
    splat,
    store,
)
from triptych_kernels.cpu.target import helper, kernel, native
from triptych_kernels.cpu.tasks import count
from triptych_kernels.recurrent import L2_EPS, NO_SLOT

_ADDRESSES = ("order", "query_starts", "read_slots", "write_slots")
_NUMBERS = ("sequences", "key_heads", "value_heads", "key_dim", "value_dim", "conv_size", "conv_width", "input_width")
PLAN = np.dtype([(name, np.int64) for name in ("task_function", *_ADDRESSES, *_NUMBERS)])
"""A StateBatch and its DeltaHeads as kernels see them. `_ADDRESSES` are those of int32 arrays."""

WEIGHTS = np.dtype([*((name, np.int64) for name in ("conv", "rates", "dt_bias", "norm")), ("eps", np.float64)])
"""DeltaWeights, with the addresses of its tensors."""

_CHUNK = 32
_LEAST_LOG_DECAY = -40.0  # A stronger decay counts as total. It would make subnormals, which are slow on Intel's cores.


@helper
def _padded(size: int) -> int:
    return ceil_div(size, LANES) * LANES


@helper
def _conv_input(plan: Any, projected: Pointer, history: Pointer, token: int) -> Pointer:
    """A token's row. Those before the step's first are in the slot's `history`."""
    if token < 0:
        return at(history, (plan.conv_size - 1 + token) * plan.conv_width)
    return at(projected, token * plan.input_width)


@helper
def _convolve(
    plan: Any, taps: Pointer, projected: Pointer, history: Pointer, earliest: int, token: int, first: int, size: int,
    out: Pointer,
) -> float:  # fmt: skip
    """The convolution and SiLU of one head's channels, padded with zeros. Gives their sum of squares."""
    squares = splat(0.0)
    oldest = token + 1 - plan.conv_size
    for i in range(0, size, LANES):
        total = splat(0.0)
        for source in range(max(oldest, earliest), token + 1):
            x = load_some(_conv_input(plan, projected, history, source), first + i, size - i)
            total = fma(x, load_some(taps, (source - oldest) * plan.conv_width + first + i, size - i), total)
        total = total * sigmoid(total)
        squares = fma(total, total, squares)
        store(out, i, total)
    return lane_sum(squares)


@helper
def _remember(
    plan: Any, projected: Pointer, history: Pointer, earliest: int, tokens: int, first: int, size: int, out: Pointer
) -> None:
    """Keeps these channels of the last inputs. `out` may be `history`."""
    for age in range(plan.conv_size - 1):
        token = tokens - (plan.conv_size - 1) + age
        row = _conv_input(plan, projected, history, token)
        for i in range(0, size, LANES):
            x = load_some(row, first + i, size - i) if token >= earliest else splat(0.0)
            store_some(out, age * plan.conv_width + first + i, size - i, x)


@helper
def _scale(x: Pointer, size: int, factor: float) -> None:
    for i in range(0, size, LANES):
        store(x, i, load(x, i) * factor)


@helper
def _recall(strip: Pointer, rows: int, key: Pointer) -> Vector:
    """key @ strip. Even and odd rows have a sum each, since one would wait for its own last addition."""
    even = odd = splat(0.0)
    for row in range(0, rows, 2):
        even = fma(key[row], load(strip, row * LANES), even)
        odd = fma(key[row + 1], load(strip, (row + 1) * LANES), odd)
    return even + odd


@helper
def _update(
    strip: Pointer, rows: int, decay: float, key: Pointer, change: Vector, query: Pointer, next_key: Pointer
) -> tuple[Vector, Vector]:
    """strip = decay * strip + outer(key, change). In the same pass it does `_recall` of `query` and of `next_key`."""
    read_even = read_odd = next_even = next_odd = splat(0.0)
    for row in range(0, rows, 2):
        even = fma(key[row], change, load(strip, row * LANES) * decay)
        store(strip, row * LANES, even)
        read_even = fma(query[row], even, read_even)
        next_even = fma(next_key[row], even, next_even)
        odd = fma(key[row + 1], change, load(strip, (row + 1) * LANES) * decay)
        store(strip, (row + 1) * LANES, odd)
        read_odd = fma(query[row + 1], odd, read_odd)
        next_odd = fma(next_key[row + 1], odd, next_odd)
    return read_even + read_odd, next_even + next_odd


@helper
def _delta_rule(
    matrix: Pointer, rows: int, columns: int, tokens: int, queries: Pointer, keys: Pointer, values: Pointer,
    betas: Pointer, decays: Pointer,
) -> None:  # fmt: skip
    """Takes a head's matrix through a chunk. What each query reads replaces its token's value."""
    for column in range(0, columns, LANES):
        strip = at(matrix, column * rows)
        recalled = _recall(strip, rows, keys)
        for token in range(tokens):
            home = token * columns + column
            change = (load(values, home) - recalled * decays[token]) * betas[token]
            key = at(keys, token * rows)
            next_key = at(keys, min(token + 1, tokens - 1) * rows)
            read, recalled = _update(strip, rows, decays[token], key, change, at(queries, token * rows), next_key)
            store(values, home, read)


@helper
def _decay(weights: Any, head: int, a: float) -> float:
    x = np.float64(a) + floats_at(weights.dt_bias)[head]
    log_decay = -floats_at(weights.rates)[head] * (max(x, 0.0) + math.log1p(math.exp(-abs(x))))
    return 0.0 if log_decay < _LEAST_LOG_DECAY else math.exp(log_decay)


@helper
def _gated_norm(weights: Any, read: Pointer, z: Pointer, size: int, out: Pointer) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        squares = fma(load(read, i), load(read, i), squares)
    scale = 1 / math.sqrt(lane_sum(squares) / size + weights.eps)
    for i in range(0, size, LANES):
        gate = load_some(z, i, size - i)
        normed = load(read, i) * scale * load_some(floats_at(weights.norm), i, size - i)
        store_some(out, i, size - i, normed * gate * sigmoid(gate))


@helper
def _run_chunks(
    plan: Any, weights: Any, key_head: int, tokens: int, projected: Pointer, history: Pointer, earliest: int,
    matrices: Pointer, out: Pointer,
) -> None:  # fmt: skip
    """`matrices` are those of the key head's value heads. No token before `earliest` exists."""
    rows = _padded(plan.key_dim)
    columns = _padded(plan.value_dim)
    group = plan.value_heads // plan.key_heads
    key_width = plan.key_heads * plan.key_dim
    value_width = plan.value_heads * plan.value_dim
    taps = floats_at(weights.conv)
    queries = allocate(_CHUNK * (2 * rows + columns + 2))
    keys = at(queries, _CHUNK * rows)
    values = at(keys, _CHUNK * rows)
    betas = at(values, _CHUNK * columns)
    decays = at(betas, _CHUNK)

    for start in range(0, tokens, _CHUNK):
        length = min(_CHUNK, tokens - start)
        for i in range(length):
            for part, scale in ((0, plan.key_dim**-0.5), (1, 1.0)):  # The query, and the key.
                x = at(queries, (part * _CHUNK + i) * rows)
                channel = part * key_width + key_head * plan.key_dim
                squares = _convolve(plan, taps, projected, history, earliest, start + i, channel, plan.key_dim, x)
                _scale(x, rows, scale / math.sqrt(squares + L2_EPS))
        for member in range(group):
            head = key_head * group + member
            channel = 2 * key_width + head * plan.value_dim
            for i in range(length):
                value = at(values, i * columns)
                _convolve(plan, taps, projected, history, earliest, start + i, channel, plan.value_dim, value)
                b_and_a = at(projected, (start + i) * plan.input_width + plan.conv_width + value_width)
                betas[i] = 1 / (1 + math.exp(-np.float64(b_and_a[head])))
                decays[i] = _decay(weights, head, b_and_a[plan.value_heads + head])
            matrix = at(matrices, member * rows * columns)
            _delta_rule(matrix, rows, columns, length, queries, keys, values, betas, decays)
            for i in range(length):
                z = at(projected, (start + i) * plan.input_width + plan.conv_width + head * plan.value_dim)
                target = at(out, (start + i) * value_width + head * plan.value_dim)
                _gated_norm(weights, at(values, i * columns), z, plan.value_dim, target)
    free(queries)


def _task(
    number: int, plan: Any, weights: Any, projected: Pointer, out: Pointer, conv: Pointer, matrices: Pointer
) -> None:
    sequence = ints_at(plan.order)[number // plan.key_heads]
    key_head = number % plan.key_heads
    start = np.int64(ints_at(plan.query_starts)[sequence])
    tokens = ints_at(plan.query_starts)[sequence + 1] - start
    read_slot = np.int64(ints_at(plan.read_slots)[sequence])
    write_slot = np.int64(ints_at(plan.write_slots)[sequence])
    group = plan.value_heads // plan.key_heads
    projected = at(projected, start * plan.input_width)
    out = at(out, start * plan.value_heads * plan.value_dim)

    size = group * _padded(plan.key_dim) * _padded(plan.value_dim)
    before = at(matrices, (read_slot * plan.key_heads + key_head) * size)
    own = allocate(size) if write_slot == NO_SLOT else at(matrices, (write_slot * plan.key_heads + key_head) * size)
    if read_slot == NO_SLOT or read_slot != write_slot:
        for i in range(0, size, LANES):
            store(own, i, splat(0.0) if read_slot == NO_SLOT else load(before, i))

    history = at(conv, read_slot * (plan.conv_size - 1) * plan.conv_width)
    earliest = 0 if read_slot == NO_SLOT else 1 - plan.conv_size
    _run_chunks(plan, weights, key_head, tokens, projected, history, earliest, own, out)
    if write_slot == NO_SLOT:
        free(own)
        return

    kept = at(conv, write_slot * (plan.conv_size - 1) * plan.conv_width)
    key_width = plan.key_heads * plan.key_dim
    for first, width in ((0, plan.key_dim), (key_width, plan.key_dim), (2 * key_width, group * plan.value_dim)):
        _remember(plan, projected, history, earliest, tokens, first + key_head * width, width, kept)


@functools.cache
def task_function() -> int:
    """The address of the code that runs a task. The first call compiles it."""
    return int(native(_task, types.int64, from_dtype(PLAN), from_dtype(WEIGHTS), *[FLOAT_POINTER] * 4).address)


@helper
def task_count(plan: Any) -> int:
    return plan.sequences * plan.key_heads


@helper
def run_task(
    number: int, plan: Any, weights: Any, projected: Pointer, out: Pointer, conv: Pointer, matrices: Pointer
) -> None:
    call(plan.task_function, (number, plan, weights, projected, out, conv, matrices))


@helper
def _work(counter: Pointer, plan: Any, weights: Any, projected: Any, out: Any, conv: Any, matrices: Any) -> None:
    number = count(counter)
    while number < task_count(plan[0]):
        run_task(number, plan[0], weights[0], pointer(projected), pointer(out), pointer(conv), pointer(matrices))
        number = count(counter)


@kernel
def run(plan: Any, weights: Any, projected: Any, out: Any, conv: Any, matrices: Any, threads: int) -> None:
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _work(pointer(counter), plan, weights, projected, out, conv, matrices)
