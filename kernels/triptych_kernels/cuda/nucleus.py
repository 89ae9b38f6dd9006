"""Finds a wide nucleus by bisection, so that the host need not ask the card which rows have one.

Weights are compared as their bits, which for floats from 0 to 1 are integers of 30 bits in the same order.
"""

import triton
import triton.language as tl
from torch import Tensor

from triptych_kernels.cuda.launch import power_of_two
from triptych_kernels.nucleus import among_likeliest

_BLOCK = 4096


def least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor, most_kept: int) -> Tensor:
    least, is_settled = among_likeliest(weights, top_k, top_p, most_kept)
    if is_settled is not None:
        size = weights.shape[1]
        settle[(len(weights),)](
            weights, top_k, top_p, is_settled, least, SIZE=size, BLOCK=min(_BLOCK, power_of_two(size)), num_warps=16
        )
    return least


@triton.jit(do_not_specialize_on_alignment=["weights"])
def settle(
    weights: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    is_settled: tl.tensor,
    least: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row a program. It overwrites `least`, unless that is settled."""
    number = tl.program_id(0)
    if tl.load(is_settled + number) == 0:
        row = weights + number.to(tl.int64) * SIZE
        most = tl.load(top_k + number).to(tl.float64)
        kth = tl.full((), 0, tl.int32)
        if most < SIZE:
            kth = highest_cut(row, most, True, SIZE, BLOCK)
        num_equal = most - total_from(row, kth + 1, True, SIZE, BLOCK)  # Top-k takes only so many that tie.
        mass = total_from(row, kth + 1, False, SIZE, BLOCK) + num_equal * kth.to(tl.float32, bitcast=True)
        cut = highest_cut(row, tl.load(top_p + number) * mass, False, SIZE, BLOCK)
        tl.store(least + number, tl.minimum(tl.maximum(cut, kth).to(tl.float32, bitcast=True), 1.0))


@triton.jit
def highest_cut(
    row: tl.tensor, wanted: tl.tensor, COUNTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The highest for which `total_from` is at least `wanted`."""
    cut = tl.full((), 0, tl.int32)
    bit = tl.full((), 1 << 29, tl.int32)
    for _ in range(30):
        cut = tl.where(total_from(row, cut + bit, COUNTS, SIZE, BLOCK) >= wanted, cut + bit, cut)
        bit = bit >> 1
    return cut


@triton.jit
def total_from(
    row: tl.tensor, cut: tl.tensor, COUNTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The sum of the weights from a cut above zero upwards, or with COUNTS their number."""
    totals = tl.zeros([BLOCK], tl.float64)
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, mask=columns < SIZE, other=0.0)
        is_kept = values.to(tl.int32, bitcast=True) >= cut
        totals += tl.where(is_kept, 1.0 if COUNTS else values, 0.0).to(tl.float64)
    return tl.sum(totals, 0)
