"""Converts weights to and from the panels that `matmul.multiply` reads."""

import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.cpu.matmul import PANEL
from triptych_kernels.cpu.simd import LANES


def order_outputs(rows: Tensor, gated: bool) -> Tensor:
    """Pads [outputs, n] to whole panels. Of a gated weight, each panel gets 16 gates and their 16 ups."""
    if not gated:
        return functional.pad(rows, (0, 0, 0, -len(rows) % PANEL))
    halves = functional.pad(rows.unflatten(0, (2, -1)), (0, 0, 0, -(len(rows) // 2) % LANES))
    return halves.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 2)


def pack(weight: Tensor, gated: bool, out: Tensor) -> None:
    """Fills `out`, [panels, 2, inputs, 16], from a weight of [outputs, inputs]."""
    halves = order_outputs(weight, gated).unflatten(0, (-1, 2, LANES))
    if weight.dtype == torch.bfloat16:  # Outputs i and i + 8 share a 32-bit word.
        out.unflatten(3, (-1, 2)).copy_(halves.unflatten(2, (2, -1)).permute(0, 1, 4, 3, 2))
    else:
        out.copy_(halves.transpose(2, 3))


def unpack(panels: Tensor) -> Tensor:
    """Float32 [inputs, outputs], with the outputs in panel order."""
    if panels.dtype == torch.bfloat16:
        panels = panels.unflatten(3, (-1, 2)).transpose(3, 4)
    return panels.movedim(2, 0).to(torch.float32, memory_format=torch.contiguous_format).flatten(1)
