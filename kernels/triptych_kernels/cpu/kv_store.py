"""Rotary embedding, fused with the write to the KV cache.

Both halves of the cache are laid out as the register tile's B operand. For each page and KV head, keys are
[head_dim, PAGE], so that one vector holds an element of 16 keys, and values are [head_dim / 16, PAGE, 16].
"""

from typing import Any

from numba import prange

from triptych_kernels.cpu.simd import LANES, Pointer, at, ceil_div, load, pointer, store
from triptych_kernels.cpu.target import helper, kernel
from triptych_kernels.interface import PAGE

_THREADED_TOKENS = 64


@helper
def _rotate(x: Pointer, rotation: Pointer, dim: int, out: Pointer, out_stride: int) -> None:
    half = dim // 2
    for i in range(half):
        cos, sin = rotation[i], rotation[half + i]
        out[i * out_stride] = x[i] * cos - x[half + i] * sin
        out[(half + i) * out_stride] = x[half + i] * cos + x[i] * sin


@helper
def store_token(
    qkv: Pointer, rotation: Pointer, rotate: bool, slot: int, heads: int, kv_heads: int, dim: int,
    queries: Pointer, keys: Pointer, values: Pointer,
) -> None:  # fmt: skip
    if rotate:
        for head in range(heads):
            _rotate(at(qkv, head * dim), rotation, dim, at(queries, head * dim), 1)
    page, offset = slot // PAGE, slot % PAGE
    padded_dim = ceil_div(dim, LANES) * LANES
    for head in range(kv_heads):
        key = at(qkv, (heads + head) * dim)
        key_home = at(keys, (page * kv_heads + head) * dim * PAGE + offset)
        if rotate:
            _rotate(key, rotation, dim, key_home, PAGE)
        else:
            for i in range(dim):
                key_home[i * PAGE] = key[i]
        value = at(qkv, (heads + kv_heads + head) * dim)
        value_home = at(values, (page * kv_heads + head) * padded_dim * PAGE + offset * LANES)
        for i in range(0, dim - LANES + 1, LANES):
            store(value_home, i * PAGE, load(value, i))
        for i in range(dim - dim % LANES, padded_dim):
            value_home[(padded_dim - LANES) * PAGE + i % LANES] = value[i] if i < dim else 0.0


@kernel
def store_kv(qkv: Any, rotation: Any, rotate: bool, slots: Any, queries: Any, keys: Any, values: Any) -> None:
    """Writes each token's key and value to its slot. Only if `rotate` does it use `rotation` and `queries`."""
    tokens, width = qkv.shape
    kv_heads = keys.shape[1]
    dim = keys.shape[2]
    heads = width // dim - 2 * kv_heads
    if tokens < _THREADED_TOKENS:
        for t in range(tokens):
            store_token(
                at(pointer(qkv), t * width), at(pointer(rotation), t * dim), rotate, slots[t], heads, kv_heads,
                dim, at(pointer(queries), t * heads * dim), pointer(keys), pointer(values),
            )  # fmt: skip
    else:
        for t in prange(tokens):
            store_token(
                at(pointer(qkv), t * width), at(pointer(rotation), t * dim), rotate, slots[t], heads, kv_heads,
                dim, at(pointer(queries), t * heads * dim), pointer(keys), pointer(values),
            )  # fmt: skip
