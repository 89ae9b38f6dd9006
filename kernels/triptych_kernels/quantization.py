"""Weights in 8 bits, with a scale for each output and each group of inputs. Activations are never rounded."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32

_ELEMENTS_AT_ONCE = 1 << 22  # A large vocabulary's head would take gigabytes in float32.


class Quantized(NamedTuple):
    values: Tensor  # int8 [outputs, groups, GROUP], with zeros beyond the inputs.
    scales: Tensor  # float32 [outputs, groups]

    @classmethod
    def of(cls, weight: Tensor) -> "Quantized":
        values = []
        scales = []
        for part in weight.split(max(1, _ELEMENTS_AT_ONCE // weight.shape[1])):
            groups = functional.pad(part.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
            scales.append(groups.abs().amax(2) / 127)
            values.append((groups / scales[-1].clamp(min=1e-30)[..., None]).round_().to(torch.int8))
        return cls(torch.cat(values), torch.cat(scales))

    def widened(self, inputs: int, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs]."""
        out = torch.empty_like(self.values, dtype=dtype)
        return torch.mul(self.values, self.scales[..., None], out=out).flatten(1)[:, :inputs]
