"""The sampler's operations, each as one kernel. Neither makes the host wait, or copies the logits.

A *weight* is a probability up to a factor, from 0 to 1. A *cut* is the least weight that is kept, as its bits: an
integer of 30 bits, which has the same order and can be found by bisection.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych_kernels.cuda.launch import power_of_two
from triptych_kernels.sampling.drawing import FIRST_CANDIDATES, DrawRows
from triptych_kernels.sampling.penalizing import PenaltyRows
from triptych_kernels.sampling.rows import beside

_ENTRY_BLOCK = 1024
_TOKEN_BLOCK = 4096


def penalize(logits: Tensor, entries: Tensor, rows: PenaltyRows) -> None:
    grid = len(rows), max(1, triton.cdiv(int(rows[:, 2].max()), _ENTRY_BLOCK))
    penalize_entries[grid](logits, logits.stride(0), entries, _uploaded(rows, logits), BLOCK=_ENTRY_BLOCK)


def choose(logits: Tensor, rows: DrawRows) -> Tensor:
    count, size = logits.shape
    temperatures, top_k, top_p, _, _ = rows.T
    if not temperatures.any():
        return logits.argmax(1)
    token_ids = logits.new_empty(count, dtype=torch.int64) if temperatures.all() else logits.argmax(1)
    is_cut = (temperatures > 0) & ((top_k < size) | (top_p < 1))
    num_best = int(min(top_k[is_cut].max(initial=1), FIRST_CANDIDATES, size))
    best = logits.topk(num_best).values if num_best > 1 else logits.amax(1)
    block = min(_TOKEN_BLOCK, power_of_two(size))
    draw[(count,)](
        logits, logits.stride(0), best, num_best, _uploaded(rows, logits), token_ids,
        SIZE=size, BLOCK=block, BLOCKS=power_of_two(triton.cdiv(size, block)), BEST=FIRST_CANDIDATES, num_warps=16,
    )  # fmt: skip
    return token_ids


def _uploaded(rows: DrawRows | PenaltyRows, logits: Tensor) -> Tensor:
    return beside(logits, np.ascontiguousarray(rows), np.float64)


@triton.jit(do_not_specialize=["row_stride"], do_not_specialize_on_alignment=["logits"])
def penalize_entries(
    logits: tl.tensor, row_stride: tl.tensor, entries: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A program has one block of one sequence's entries."""
    own = rows + 6 * tl.program_id(0)
    numbers = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = numbers < tl.load(own + 2).to(tl.int32)
    pairs = entries + 2 * (tl.load(own + 1).to(tl.int64) + numbers)
    homes = logits + tl.load(own).to(tl.int64) * row_stride + tl.load(pairs, mask=real, other=0)
    counts = tl.load(pairs + 1, mask=real, other=0).to(tl.float32)
    repetition = tl.load(own + 3).to(tl.float32)
    values = tl.load(homes, mask=real, other=0.0)
    values = tl.where(values > 0, values / repetition, values * repetition)
    for_counts = tl.load(own + 4).to(tl.float32) + tl.load(own + 5).to(tl.float32) * counts
    tl.store(homes, tl.where(counts > 0, values - for_counts, values), mask=real)


@triton.jit(do_not_specialize=["row_stride", "num_best"], do_not_specialize_on_alignment=["logits"])
def draw(
    logits: tl.tensor,
    row_stride: tl.tensor,
    best: tl.tensor,
    num_best: tl.tensor,
    rows: tl.tensor,
    token_ids: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BEST: tl.constexpr,
) -> None:
    """One row a program, which leaves a greedy one as it is. `best` has each row's largest logits, in order."""
    number = tl.program_id(0).to(tl.int64)
    own = rows + 5 * number
    temperature = tl.load(own).to(tl.float32)
    if temperature > 0:
        row = logits + number * row_stride
        peak = tl.load(best + number * num_best)
        top_k = tl.minimum(tl.load(own + 1), SIZE)
        top_p = tl.load(own + 2)
        cut = tl.maximum(bits_of(tl.load(own + 3).to(tl.float32)), 1)
        if (top_k < SIZE) | (top_p < 1):
            likeliest = weights_at(best + number * num_best, tl.arange(0, BEST), num_best, peak, temperature)
            nucleus = nucleus_cut(row, peak, temperature, likeliest, num_best, top_k, top_p, SIZE, BLOCK, BEST)
            cut = tl.maximum(cut, nucleus)
        token_id = token_at(row, peak, temperature, cut, tl.load(own + 4), SIZE, BLOCK, BLOCKS)
        tl.store(token_ids + number, token_id.to(tl.int64))


@triton.jit
def nucleus_cut(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    likeliest: tl.tensor,
    num_best: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BEST: tl.constexpr,
) -> tl.tensor:
    """That of top-k and then top-p. It searches the whole row only for one that lies beyond the `likeliest` weights."""
    ranks = tl.arange(0, BEST)
    kth = tl.max(tl.where(ranks == top_k.to(tl.int32) - 1, bits_of(likeliest), 0), 0)
    mass = tl.sum(tl.where(ranks < top_k.to(tl.int32), likeliest, 0.0).to(tl.float64), 0)
    is_beyond = top_k.to(tl.int32) > num_best
    if is_beyond:
        if top_k < SIZE:
            kth = highest_cut(row, peak, temperature, top_k, True, SIZE, BLOCK)
        count, mass = kept_from(row, peak, temperature, kth + 1, SIZE, BLOCK)
        mass += (top_k - count) * kth.to(tl.float32, bitcast=True)  # Of those that tie, only so many count.
    is_enough = tl.cumsum(likeliest.to(tl.float64), 0) >= top_p * mass
    cut = tl.max(tl.where(is_enough, bits_of(likeliest), 0), 0)
    if is_beyond & (cut == 0):
        cut = highest_cut(row, peak, temperature, top_p * mass, False, SIZE, BLOCK)
    return tl.maximum(cut, kth)


@triton.jit
def highest_cut(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    COUNTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest that keeps the `wanted` mass, or with COUNTS that many tokens."""
    cut = tl.full((), 0, tl.int32)
    bit = tl.full((), 1 << 29, tl.int32)
    for _ in range(30):
        count, mass = kept_from(row, peak, temperature, cut + bit, SIZE, BLOCK)
        cut = tl.where((count if COUNTS else mass) >= wanted, cut + bit, cut)
        bit = bit >> 1
    return cut


@triton.jit
def kept_from(
    row: tl.tensor, peak: tl.tensor, temperature: tl.tensor, cut: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The number and the sum of the weights that a cut above zero keeps."""
    counts = tl.zeros([BLOCK], tl.int32)
    sums = tl.zeros([BLOCK], tl.float64)
    for start in range(0, SIZE, BLOCK):
        kept = kept_at(row, start + tl.arange(0, BLOCK), peak, temperature, cut, SIZE)
        counts += (kept > 0).to(tl.int32)
        sums += kept
    return tl.sum(counts, 0).to(tl.float64), tl.sum(sums, 0)


@triton.jit
def token_at(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    cut: tl.tensor,
    quantile: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """The first at which the running sum of the kept weights reaches that part of the whole."""
    blocks = tl.arange(0, BLOCKS)
    totals = tl.zeros([BLOCKS], tl.float64)
    for start in range(0, SIZE, BLOCK):
        total = tl.sum(kept_at(row, start + tl.arange(0, BLOCK), peak, temperature, cut, SIZE), 0)
        totals = tl.where(blocks * BLOCK == start, total, totals)
    point = quantile * tl.sum(totals, 0)
    block = first_to_reach(totals, point, BLOCKS)
    kept = kept_at(row, block * BLOCK + tl.arange(0, BLOCK), peak, temperature, cut, SIZE)
    return block * BLOCK + first_to_reach(kept, point - tl.sum(tl.where(blocks < block, totals, 0.0), 0), BLOCK)


@triton.jit
def first_to_reach(weights: tl.tensor, point: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """By the running sum. However that rounds, it is one with some weight, or else the very first."""
    numbers = tl.arange(0, COUNT)
    last = tl.max(tl.where(weights > 0, numbers, 0), 0)
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) >= point), numbers, last), 0)


@triton.jit
def kept_at(
    row: tl.tensor, columns: tl.tensor, peak: tl.tensor, temperature: tl.tensor, cut: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    weights = weights_at(row, columns, SIZE, peak, temperature)
    return tl.where(bits_of(weights) >= cut, weights, 0.0).to(tl.float64)


@triton.jit
def weights_at(
    row: tl.tensor, columns: tl.tensor, size: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    return tl.exp((tl.load(row + columns, mask=columns < size, other=-float("inf")) - peak) / temperature)


@triton.jit
def bits_of(weights: tl.tensor) -> tl.tensor:
    return weights.to(tl.int32, bitcast=True)
