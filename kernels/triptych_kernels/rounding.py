"""What `--activations` does to a matmul's operands. This defines what the CPU's rounded kernels compute.

In int8, both the inputs and the weights of each output are taken in groups of GROUP. A group is first rotated by a
Hadamard matrix, which leaves dot products as they are, and spreads an outlier over the whole group. It then gets a
scale of its own. So no calibration is needed, and no row depends on another.
"""

import functools
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Rounding = Literal["int8", "bfloat16"]

GROUP = 32
SIGNS = [1 - 2 * (0x9E3779B9 >> bit & 1) for bit in range(GROUP)]
"""Inputs are multiplied by these before the rotation, which would otherwise gather their mean into an outlier."""

# AVX2 is fast only while sums stay in 16 bits. It sums a group in two halves, each of every other pair of inputs.
MOST_NORM = 179
"""Of a half. Rounding adds at most 2, so a dot product of two halves is at most 181², which an int16 holds."""
MOST_CODE = 127
"""Also of the sum of a pair of inputs. Rounding adds at most 1, and an int16 holds 128 times an unsigned byte."""
LEAST_SCALE = 2.0**-60  # The squares of smaller numbers vanish.
MOST_MULTIPLE = 2**15 - 1


@functools.cache
def _rotation() -> Tensor:
    """[GROUP, GROUP]. It lengthens a vector by sqrt(GROUP)."""
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (GROUP.bit_length() - 1))
    return torch.tensor(SIGNS)[:, None] * hadamard


def round_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, as whole floats of [rows, groups, GROUP], and scales of [rows, groups, 1]."""
    rotated = _rotate(x)
    pairs = (rotated[..., ::2] + rotated[..., 1::2]).abs().amax(2, keepdim=True)
    scales = torch.maximum(_least_scales(rotated), pairs / MOST_CODE)
    return rotated.div_(scales).round_(), scales


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes likewise. Scales are whole multiples, [outputs, groups, 1], of a unit for each output, [outputs, 1, 1]."""
    rotated = _rotate(weight)
    scales = _least_scales(rotated)
    units = scales.amax(1, keepdim=True) / MOST_MULTIPLE
    multiples = (scales / units).ceil_().clamp_(max=MOST_MULTIPLE)
    return rotated.div_(multiples * units).round_(), multiples, units / GROUP


def rounded_product(x: Tensor, weight: Tensor, rounding: Rounding) -> Tensor:
    """x @ weight.T, with both rounded, in plain arithmetic."""
    if rounding == "bfloat16":
        return x.bfloat16().float() @ weight.bfloat16().float().T
    codes, multiples, units = round_weights(weight)
    return torch.mul(*round_inputs(x)).flatten(1) @ (codes * multiples * units).flatten(1).T


def rounded_bytes(outputs: int, inputs: int) -> int:
    """What a weight takes in int8, with its multiples and units."""
    return outputs * (-(-inputs // GROUP) * (GROUP + 4) + 4)


def _rotate(rows: Tensor) -> Tensor:
    return functional.pad(rows.float(), (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP)) @ _rotation()


def _least_scales(groups: Tensor) -> Tensor:
    in_half = functional.one_hot(torch.arange(GROUP) // 2 % 2).float()
    norms = (groups.square() @ in_half).amax(2, keepdim=True).sqrt()
    peaks = groups.abs().amax(2, keepdim=True)
    return torch.maximum(norms / MOST_NORM, peaks / MOST_CODE).clamp_(min=LEAST_SCALE)
