"""Checks of the norms and the gate."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from triptych_kernels.checks.check import Check, Draw
from triptych_kernels.interface import Kernels

_TOKENS = 5
_EPS = 0.1  # Large enough to show.


@dataclass(frozen=True)
class RmsNormCheck(Check):
    kernel = "RMS norm"

    size: int

    def __str__(self) -> str:
        return str(self.size)

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        for weight in _in_both_types(kernels, draw.normal(self.size)):
            yield kernels.rms_norm(kernels.place(draw.normal(_TOKENS, self.size)), weight, _EPS)


@dataclass(frozen=True)
class LayerNormCheck(Check):
    kernel = "layer norm"

    size: int

    def __str__(self) -> str:
        return str(self.size)

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        x, weight, bias = map(kernels.place, (draw.normal(_TOKENS, self.size) + 1, *draw.normal(2, self.size)))
        yield kernels.layer_norm(x, weight, bias, _EPS)


@dataclass(frozen=True)
class HeadNormCheck(Check):
    kernel = "head norms"

    width: int
    heads: int
    dim: int

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.dim}, in {self.width}"

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        for weights in _in_both_types(kernels, draw.normal(self.heads, self.dim)):
            yield kernels.rms_norm_heads(kernels.place(draw.normal(_TOKENS, self.width)), weights, _EPS)


@dataclass(frozen=True)
class GateCheck(Check):
    kernel = "sigmoid gate"

    width: int
    gates: int

    def __str__(self) -> str:
        return f"{self.width} by {self.gates}"

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        x, gates = (kernels.place(draw.normal(_TOKENS, size)) for size in (self.width, self.gates))
        yield kernels.sigmoid_gate(x, gates)


def _in_both_types(kernels: Kernels, weight: Tensor) -> tuple[Tensor, Tensor]:
    return kernels.place(weight), weight.to(kernels.device, torch.float32)
