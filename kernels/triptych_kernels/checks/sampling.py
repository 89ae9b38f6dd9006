"""The check of where top-k and top-p cut."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from triptych_kernels.checks.check import Check, Draw
from triptych_kernels.interface import Kernels


@dataclass(frozen=True)
class NucleusCheck(Check):
    kernel = "top-k and top-p"
    in_float32 = True

    vocab_size: int

    def __str__(self) -> str:
        return f"{self.vocab_size} tokens"

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        """A narrow nucleus, a wide one, and a wide top-k."""
        size = self.vocab_size
        top_k = torch.tensor([[min(20, size)], [size], [size * 2 // 3]])
        top_p = torch.tensor([[0.8], [0.9], [0.99]], dtype=torch.float64)
        weights = Draw().uniform(len(top_k), size).to(kernels.device)
        yield kernels.least_kept(weights, top_k.to(kernels.device), top_p.to(kernels.device), size)
