"""Rotary embedding, fused with the write to the KV cache.

Both halves of the cache are laid out as the register tile's B operand. For each page and KV head, keys are
[head_dim, PAGE], so that one vector holds an element of 16 keys, and values are [head_dim / 16, PAGE, 16].
"""

from typing import Any

import numpy as np
from numba import prange

from triptych_kernels.cpu.simd import LANES, Pointer, at, ceil_div, ints_at, load, pointer, store
from triptych_kernels.cpu.target import helper, kernel
from triptych_kernels.paged_batch import PAGE

_THREADED_TOKENS = 64


@helper
def _rotate(
    x: Pointer, rotation: Pointer, dim: int, rotated_dim: int, interleaved: bool, out: Pointer, out_stride: int
) -> None:
    half = rotated_dim // 2
    if interleaved:
        for i in range(half):
            cos, sin = rotation[i], rotation[half + i]
            out[2 * i * out_stride] = x[2 * i] * cos - x[2 * i + 1] * sin
            out[(2 * i + 1) * out_stride] = x[2 * i + 1] * cos + x[2 * i] * sin
    else:
        for i in range(half):
            cos, sin = rotation[i], rotation[half + i]
            out[i * out_stride] = x[i] * cos - x[half + i] * sin
            out[(half + i) * out_stride] = x[half + i] * cos + x[i] * sin
    for i in range(rotated_dim, dim):
        out[i * out_stride] = x[i]


@helper
def rotate_queries(plan: Any, token: Any, source: Pointer, rotation: Pointer, queries: Pointer) -> None:
    """`source` is the token's own row, and the other two are those of the whole batch."""
    angles = at(rotation, token * plan.rotated_dim)
    for head in range(plan.heads):
        target = at(queries, (token * plan.heads + head) * plan.dim)
        _rotate(at(source, head * plan.dim), angles, plan.dim, plan.rotated_dim, plan.interleaved != 0, target, 1)


@helper
def _store(
    kv: Pointer, angles: Pointer, rotated_dim: int, interleaved: bool, slot: int, kv_heads: int, dim: int,
    keys: Pointer, values: Pointer,
) -> None:  # fmt: skip
    page, offset = slot // PAGE, slot % PAGE
    padded_dim = ceil_div(dim, LANES) * LANES
    for head in range(kv_heads):
        key_home = at(keys, (page * kv_heads + head) * dim * PAGE + offset)
        _rotate(at(kv, head * dim), angles, dim, rotated_dim, interleaved, key_home, PAGE)
        value = at(kv, (kv_heads + head) * dim)
        value_home = at(values, (page * kv_heads + head) * padded_dim * PAGE + offset * LANES)
        for i in range(0, dim - LANES + 1, LANES):
            store(value_home, i * PAGE, load(value, i))
        for i in range(dim - dim % LANES, padded_dim):
            value_home[(padded_dim - LANES) * PAGE + i % LANES] = value[i] if i < dim else 0.0


@helper
def rotate_and_store_token(
    plan: Any, token: Any, qkv: Pointer, rotation: Pointer, queries: Pointer, keys: Pointer, values: Pointer
) -> None:
    """`plan` is a record of `attention.PLAN`."""
    row = at(qkv, token * (plan.heads + 2 * plan.kv_heads) * plan.dim)
    rotate_queries(plan, token, row, rotation, queries)
    _store(
        at(row, plan.heads * plan.dim), at(rotation, token * plan.rotated_dim), plan.rotated_dim,
        plan.interleaved != 0, int(ints_at(plan.slots)[token]), plan.kv_heads, plan.dim, keys, values,
    )  # fmt: skip


@kernel
def rotate_and_store(plan: Any, qkv: Any, rotation: Any, queries: Any, keys: Any, values: Any) -> None:
    if len(qkv) < _THREADED_TOKENS:
        for token in range(len(qkv)):
            rotate_and_store_token(
                plan[0], token, pointer(qkv), pointer(rotation), pointer(queries), pointer(keys), pointer(values)
            )
    else:
        for token in prange(len(qkv)):
            rotate_and_store_token(
                plan[0], np.int64(token), pointer(qkv), pointer(rotation), pointer(queries), pointer(keys),
                pointer(values),
            )  # fmt: skip


@kernel
def rotate(plan: Any, source: Any, rotation: Any, queries: Any) -> None:
    for token in prange(len(source)):
        row = at(pointer(source), token * source.shape[1])
        rotate_queries(plan[0], np.int64(token), row, pointer(rotation), pointer(queries))


@kernel
def store_kv(rows: Any, slots: Any, keys: Any, values: Any) -> None:
    """Writes each token's key and value, which end its row, to its slot as they are."""
    width = rows.shape[1]
    kv_heads = keys.shape[1]
    dim = keys.shape[2]
    for token in prange(len(rows)):
        kv = at(pointer(rows), (token + 1) * width - 2 * kv_heads * dim)
        _store(kv, kv, 0, False, int(slots[token]), kv_heads, dim, pointer(keys), pointer(values))
