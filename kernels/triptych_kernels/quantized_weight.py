"""A quantized weight, in the one form that every checkpoint format is read into and that every backend packs."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Encoding = Literal["uint4", "uint8", "e2m1", "e4m3"]
"""What a code stands for: an integer, from which a zero point is taken, or a float of 4 or 8 bits."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The fourth bit is the sign.


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of codes, with a scale for each output and each group of inputs. It lives only while a layer loads."""

    encoding: Encoding
    codes: Tensor  # uint8 [outputs, inputs], one to a byte.
    scales: Tensor  # [outputs, groups], in the float type that the checkpoint stores.
    groups: Tensor  # int64 [inputs]: each one's group. Act-order shuffles them, and a rank's slice may cut them short.
    zeros: Tensor | None = None  # int16 [outputs, groups], for integers.
    scale_divisors: Tensor | None = None  # float32 [outputs]: NVFP4's global scale.

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, outputs: slice) -> "QuantizedWeight":
        return replace(
            self,
            codes=self.codes[outputs],
            scales=self.scales[outputs],
            zeros=None if self.zeros is None else self.zeros[outputs],
            scale_divisors=None if self.scale_divisors is None else self.scale_divisors[outputs],
        )

    def dequantized(self) -> Tensor:
        """Float32 [outputs, inputs]. This defines what the kernels compute with."""
        scales = self.scales.float()
        if self.scale_divisors is not None:
            scales = scales / self.scale_divisors[:, None]
        numbers = self._numbers()
        if self.zeros is not None:
            numbers -= self.zeros[:, self.groups]
        return numbers * scales[:, self.groups]

    def _numbers(self) -> Tensor:
        if self.encoding == "e2m1":
            return torch.tensor([*_E2M1, *(-number for number in _E2M1)])[self.codes.int()]
        return (self.codes.view(torch.float8_e4m3fn) if self.encoding == "e4m3" else self.codes).float()
