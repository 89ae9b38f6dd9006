"""The check of the sampler's penalties and its draw."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.checks.check import Check, Draw
from triptych_kernels.interface import Kernels

# As DrawRows: greedy, a narrow nucleus, a wide one, and a wide top-k with min-p.
_DRAWS = [(0, 1, 1, 0, 1), (0.7, 20, 0.8, 0, 0.6), (4, math.inf, 0.9, 0, 0.7), (4, 400, 0.99, 0.2, 0.8)]
_POSSIBLE_TOKENS = 600  # Among all of a vocabulary, rounding alone could move a draw to the next token.


@dataclass(frozen=True)
class SamplingCheck(Check):
    kernel = "sampling"
    in_float32 = True

    vocab_size: int

    def __str__(self) -> str:
        return f"{self.vocab_size} tokens"

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        logits = draw.normal(len(_DRAWS), self.vocab_size, dtype=torch.float32)
        token_ids = draw.shuffled(self.vocab_size)
        entries = torch.stack([token_ids, draw.integers(3, self.vocab_size)], 1).int()
        penalized = logits.to(kernels.device, copy=True)
        rows = np.array([(0, 0, self.vocab_size // 2, 1.5, 0.5, 0.25), (2, 3, 20, 2, 0, 0)])
        kernels.penalize(penalized, entries.to(kernels.device), rows)
        yield penalized

        logits[:, token_ids[_POSSIBLE_TOKENS:]] = -torch.inf
        chosen = kernels.choose(logits.to(kernels.device), np.array(_DRAWS))
        yield functional.one_hot(chosen.cpu(), self.vocab_size)
