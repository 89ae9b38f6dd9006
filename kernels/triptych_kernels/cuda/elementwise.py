"""Fused steps between the matmuls. Each computes in float32 and takes one token a program."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr
) -> None:
    columns = tl.arange(0, PADDED_SIZE)
    homes = tl.program_id(0).to(tl.int64) * SIZE + columns
    real = columns < SIZE
    row = tl.load(x + homes, mask=real, other=0.0).to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row, 0) / SIZE + eps)
    scaled = normed * tl.load(weight + columns, mask=real).to(tl.float32)
    tl.store(out + homes, scaled.to(out.dtype.element_ty), mask=real)


@triton.jit
def rms_norm_heads(
    x: tl.tensor,
    weights: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """In place, on the first HEADS heads of a row."""
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    columns = heads * DIM + dims
    real = (heads < HEADS) & (dims < DIM)
    homes = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(homes, mask=real, other=0.0).to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row, 1) / DIM + eps)[:, None]
    tl.store(homes, (normed * tl.load(weights + columns, mask=real).to(tl.float32)).to(x.dtype.element_ty), mask=real)


@triton.jit
def gated_product(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """silu(gate) * up, or with GELU gelu_tanh(gate) * up. As (1 + tanh(y)) / 2 is sigmoid(2y), they differ little."""
    slope = 1.5957691216057308 * (1 + 0.044715 * gate * gate) if GELU else 1.0
    return gate * tl.sigmoid(slope * gate) * up


@triton.jit
def glu(x: tl.tensor, out: tl.tensor, GELU: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """out[tokens, SIZE] is the gated product, where a row of `x` is [gate, up]."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < SIZE
    gate = tl.load(x + token * 2 * SIZE + columns, mask=real, other=0.0).to(tl.float32)
    up = tl.load(x + token * 2 * SIZE + SIZE + columns, mask=real, other=0.0).to(tl.float32)
    tl.store(out + token * SIZE + columns, gated_product(gate, up, GELU).to(out.dtype.element_ty), mask=real)


@triton.jit
def sigmoid_gate(x: tl.tensor, gates: tl.tensor, SIZE: tl.constexpr, GATES: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """x[tokens, SIZE] *= sigmoid(gates[tokens, GATES]), where GATES is SIZE or 1."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < SIZE
    homes = x + token * SIZE + columns
    gate = tl.load(gates + token * GATES + columns % GATES, mask=real, other=0.0).to(tl.float32)
    tl.store(homes, (tl.load(homes, mask=real, other=0.0) * tl.sigmoid(gate)).to(x.dtype.element_ty), mask=real)


@triton.jit
def _store(homes: tl.tensor, x: tl.tensor, mask: tl.tensor, scale: float, LARGEST: tl.constexpr) -> None:
    """With LARGEST, the homes are of another type, for which `x` is scaled, and saturates."""
    if LARGEST is not None:
        x = tl.clamp(tl.div_rn(x.to(tl.float32), scale), -LARGEST, LARGEST, tl.PropagateNan.ALL)
    tl.store(homes, x.to(homes.dtype.element_ty), mask=mask)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    target_stride: tl.constexpr,
    rotation: tl.tensor,
    scale: float,
    LARGEST: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Takes a head's elements in pairs. Those after the first ROTATED are turned by an angle of zero."""
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    pairs = tl.arange(0, PADDED_DIM // 2)[None, :]
    real = (heads < HEADS) & (pairs < DIM // 2)
    turns = pairs < ROTATED // 2
    cos = tl.load(rotation + pairs, mask=turns, other=1.0)
    sin = tl.load(rotation + ROTATED // 2 + pairs, mask=turns, other=0.0)
    if INTERLEAVED:
        ones = 2 * pairs
        others = ones + 1
    elif ROTATED == DIM:
        ones = pairs
        others = pairs + DIM // 2
    else:
        ones = tl.where(turns, pairs, 2 * pairs)
        others = tl.where(turns, pairs + ROTATED // 2, 2 * pairs + 1)
    one = tl.load(source + heads * DIM + ones, mask=real, other=0.0).to(tl.float32)
    other = tl.load(source + heads * DIM + others, mask=real, other=0.0).to(tl.float32)
    homes = target + heads * target_stride
    _store(homes + ones, one * cos - other * sin, real, scale, LARGEST)
    _store(homes + others, other * cos + one * sin, real, scale, LARGEST)


@triton.jit
def rotate(
    x: tl.tensor,
    rotation: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """out[tokens, HEADS, DIM] is the first HEADS heads of x[tokens, WIDTH], rotated."""
    token = tl.program_id(0).to(tl.int64)
    _rotate_heads(
        x + token * WIDTH, out + token * HEADS * DIM, DIM, rotation + token * ROTATED, 1.0, None,
        HEADS, PADDED_HEADS, DIM, PADDED_DIM, ROTATED, INTERLEAVED,
    )  # fmt: skip


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scale: float,
    value_scale: float,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    LARGEST: tl.constexpr,  # That the cache can hold, if its type is not that of `qkv`.
) -> None:
    """With no KV_HEADS, it only rotates the queries."""
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * (HEADS + 2 * KV_HEADS) * DIM
    angles = rotation + token * ROTATED
    query = queries + token * HEADS * DIM
    _rotate_heads(row, query, DIM, angles, 1.0, None, HEADS, PADDED_HEADS, DIM, PADDED_DIM, ROTATED, INTERLEAVED)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot < 0) | (KV_HEADS == 0):
        return
    home = (slot // PAGE * KV_HEADS * PAGE + slot % PAGE) * DIM
    key = row + HEADS * DIM
    _rotate_heads(
        key, keys + home, PAGE * DIM, angles, key_scale, LARGEST,
        KV_HEADS, PADDED_KV_HEADS, DIM, PADDED_DIM, ROTATED, INTERLEAVED,
    )  # fmt: skip
    heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real = (heads < KV_HEADS) & (dims < DIM)
    value = tl.load(key + (KV_HEADS + heads) * DIM + dims, mask=real, other=0.0)
    _store(values + home + heads * PAGE * DIM + dims, value, real, value_scale, LARGEST)
