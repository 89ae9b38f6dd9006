"""Rotary embedding, fused with the write to the KV cache.

Both halves of the cache are laid out as the register tile's B operand. For each page and KV head, keys are
[head_dim, PAGE], so that one vector holds an element of 16 keys, and values are [head_dim / 16, PAGE, 16].
A `plan` is a record of `attention.PLAN`, and a `cache` one of `attention.CACHE`.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba import from_dtype, prange, types

from triptych_kernels.cpu.attention import CACHE
from triptych_kernels.cpu.kv_elements import pointer_type, write
from triptych_kernels.cpu.simd import (
    FLOAT_POINTER,
    LANES,
    Pointer,
    at,
    call,
    ceil_div,
    floats_at,
    ints_at,
    load,
    pointer,
)
from triptych_kernels.cpu.target import helper, kernel, native
from triptych_kernels.paged_batch import PAGE

_THREADED_TOKENS = 64


@helper
def _rotate(
    x: Pointer, rotation: Pointer, dim: int, rotated_dim: int, interleaved: int, out: Pointer, out_stride: int,
    scale: np.float32,
) -> None:  # fmt: skip
    half = rotated_dim // 2
    if interleaved:
        for i in range(half):
            cos, sin = rotation[i], rotation[half + i]
            write(out, 2 * i * out_stride, x[2 * i] * cos - x[2 * i + 1] * sin, scale)
            write(out, (2 * i + 1) * out_stride, x[2 * i + 1] * cos + x[2 * i] * sin, scale)
    else:
        for i in range(half):
            cos, sin = rotation[i], rotation[half + i]
            write(out, i * out_stride, x[i] * cos - x[half + i] * sin, scale)
            write(out, (half + i) * out_stride, x[half + i] * cos + x[i] * sin, scale)
    for i in range(rotated_dim, dim):
        write(out, i * out_stride, x[i], scale)


@helper
def rotate_queries(plan: Any, token: Any, source: Pointer, rotation: Pointer, queries: Pointer) -> None:
    """`source` is the token's own row, and the other two are those of the whole batch."""
    angles = at(rotation, token * plan.rotated_dim)
    for head in range(plan.heads):
        query = at(source, head * plan.dim)
        target = at(queries, (token * plan.heads + head) * plan.dim)
        _rotate(query, angles, plan.dim, plan.rotated_dim, plan.interleaved, target, 1, np.float32(1))


def _store(
    kv: Pointer, angles: Pointer, rotated_dim: int, interleaved: int, slot: int, kv_heads: int, dim: int,
    cache: Any, keys: Pointer, values: Pointer,
) -> None:  # fmt: skip
    page, offset = slot // PAGE, slot % PAGE
    padded_dim = ceil_div(dim, LANES) * LANES
    for head in range(kv_heads):
        key_home = at(keys, (page * kv_heads + head) * dim * PAGE + offset)
        _rotate(at(kv, head * dim), angles, dim, rotated_dim, interleaved, key_home, PAGE, cache.key_scale)
        value = at(kv, (kv_heads + head) * dim)
        value_home = at(values, (page * kv_heads + head) * padded_dim * PAGE + offset * LANES)
        for i in range(0, dim - LANES + 1, LANES):
            write(value_home, i * PAGE, load(value, i), cache.value_scale)
        for i in range(dim - dim % LANES, padded_dim):
            write(value_home, (padded_dim - LANES) * PAGE + i % LANES, value[i] if i < dim else 0.0, cache.value_scale)


@functools.cache
def store_function(kv_dtype: torch.dtype) -> int:
    """The address of the code that writes one token to a cache of this type. The first call compiles it."""
    numbers = [types.int64] * 5
    elements = pointer_type(kv_dtype)
    return native(_store, FLOAT_POINTER, FLOAT_POINTER, *numbers, from_dtype(CACHE), elements, elements).address


@helper
def rotate_and_store_token(
    plan: Any, token: Any, qkv: Pointer, rotation: Pointer, queries: Pointer, cache: Any
) -> None:
    row = at(qkv, token * (plan.heads + 2 * plan.kv_heads) * plan.dim)
    rotate_queries(plan, token, row, rotation, queries)
    arguments = (
        at(row, plan.heads * plan.dim), at(rotation, token * plan.rotated_dim), plan.rotated_dim, plan.interleaved,
        np.int64(ints_at(plan.slots)[token]), plan.kv_heads, plan.dim,
        cache, floats_at(cache.keys), floats_at(cache.values),
    )  # fmt: skip
    call(plan.store_function, arguments)


@kernel
def rotate_and_store(plan: Any, qkv: Any, rotation: Any, queries: Any, cache: Any) -> None:
    if len(qkv) < _THREADED_TOKENS:
        for token in range(len(qkv)):
            rotate_and_store_token(plan[0], token, pointer(qkv), pointer(rotation), pointer(queries), cache[0])
    else:
        for each in prange(len(qkv)):
            rotate_and_store_token(plan[0], np.int64(each), pointer(qkv), pointer(rotation), pointer(queries), cache[0])


@kernel
def rotate(plan: Any, source: Any, rotation: Any, queries: Any) -> None:
    for token in prange(len(source)):
        row = at(pointer(source), token * source.shape[1])
        rotate_queries(plan[0], np.int64(token), row, pointer(rotation), pointer(queries))


@helper
def _store_unrotated(function: int, kv: Pointer, slot: int, kv_heads: int, dim: int, cache: Any) -> None:
    keys, values = floats_at(cache.keys), floats_at(cache.values)
    call(function, (kv, kv, 0, 0, np.int64(slot), kv_heads, dim, cache, keys, values))


@kernel
def store_kv(function: int, rows: Any, slots: Any, kv_heads: int, dim: int, cache: Any) -> None:
    """Writes each token's key and value, which end its row, to its slot. `function` is the cache's `store_function`."""
    width = rows.shape[1]
    for token in prange(len(rows)):
        kv = at(pointer(rows), (token + 1) * width - 2 * kv_heads * dim)
        _store_unrotated(function, kv, slots[token], kv_heads, dim, cache[0])
