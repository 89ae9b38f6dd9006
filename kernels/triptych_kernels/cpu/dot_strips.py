"""Rounds a weight, and lays it out as `dot_tiles` reads it."""

import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.cpu import packing
from triptych_kernels.cpu.dot_tiles import GROUP_INPUTS
from triptych_kernels.cpu.dots import Dot
from triptych_kernels.cpu.memory import Arena
from triptych_kernels.quantized_weight import QuantizedWeight
from triptych_kernels.rounding import round_weights

_ELEMENTS_AT_ONCE = 1 << 17  # They stay in the cache through every pass of the rounding.


def pack_rounded(weight: Tensor | QuantizedWeight, dot: Dot, gated: bool, arena: Arena) -> Tensor:
    """[outputs, inputs] to int32 [strips, lines, STRIP]. Outputs are ordered as `packing.order_outputs` says."""
    outputs, inputs = weight.shape
    height = max(1, _ELEMENTS_AT_ONCE // inputs)
    pieces = (weight[first : first + height] for first in range(0, outputs, height))
    words = torch.cat([_words(piece if isinstance(piece, Tensor) else piece.dequantized(), dot) for piece in pieces])
    return packing.pack(packing.order_outputs(words, gated), arena)


def unpack_bfloat16(strips: Tensor, inputs: int) -> Tensor:
    """What `pack_rounded` gave in bfloat16, as [outputs, inputs]."""
    return strips.transpose(1, 2).contiguous().flatten(0, 1).view(torch.bfloat16)[:, :inputs]


def _words(weight: Tensor, dot: Dot) -> Tensor:
    if dot.rounding == "bfloat16":
        padded = functional.pad(weight.bfloat16(), (0, -weight.shape[1] % GROUP_INPUTS["bfloat16"]))
        return padded.contiguous().view(torch.int32)
    codes, multiples, units = round_weights(weight)
    stored = codes.add_(dot.weight_zero).to(torch.int16).to(torch.uint8)
    if dot.sums == "int16":
        multiples = multiples.to(torch.int16).repeat(1, 1, 2)
    groups = torch.cat([stored.view(torch.int32), multiples.view(torch.int32)], dim=2)
    return torch.hstack([groups.flatten(1), units.flatten(1).view(torch.int32)])
