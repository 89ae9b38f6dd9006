"""A weight without its values: its shape and how it is stored."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from triptych_kernels.checks.check import Draw, dtype_name
from triptych_kernels.packed_weight import BITS
from triptych_kernels.quantized_weight import Encoding, QuantizedWeight

_TYPICAL_NUMBER = {"uint4": 6, "uint8": 100, "e2m1": 3, "e4m3": 100}  # That a random code stands for.
_LARGEST_FP8_SCALE = 200


def input_groups(inputs: int, group_size: int | None, act_order: bool = False) -> Tensor:
    """Each input's group. With no size there is one."""
    return (Draw().shuffled(inputs) if act_order else torch.arange(inputs)) // (group_size or inputs)


@dataclass(frozen=True)
class Matrix:
    outputs: int
    inputs: int
    dtype: torch.dtype = torch.bfloat16  # Of its values, or of a quantized one's scales.
    encoding: Encoding | None = None
    groups: tuple[int, ...] = field(default=(), repr=False)  # Each input's.
    has_zero_points: bool = False

    @classmethod
    def of(cls, weight: Tensor | QuantizedWeight) -> Self:
        outputs, inputs = weight.shape
        if isinstance(weight, Tensor):
            return cls(outputs, inputs, weight.dtype)
        groups = tuple(weight.groups.tolist())
        return cls(outputs, inputs, weight.scales.dtype, weight.encoding, groups, weight.zeros is not None)

    @classmethod
    def quantized(cls, outputs: int, inputs: int, encoding: Encoding, group_size: int, act_order: bool = False) -> Self:
        """With the scales and zero points that such codes usually have."""
        dtype = {"e2m1": torch.float8_e4m3fn, "e4m3": torch.float32}.get(encoding, torch.float16)
        groups = tuple(input_groups(inputs, group_size, act_order).tolist())
        return cls(outputs, inputs, dtype, encoding, groups, has_zero_points=encoding == "uint4")

    @property
    def storage(self) -> str:
        if not self.encoding:
            return dtype_name(self.dtype)
        shuffled = "" if list(self.groups) == sorted(self.groups) else "shuffled "
        return f"{self.encoding} in {shuffled}groups of {max(Counter(self.groups).values())}"

    def random(self, draw: Draw) -> Tensor | QuantizedWeight:
        """A weight that takes inputs of size 1 to outputs of size 1. Every code occurs."""
        if not self.encoding:
            return draw.normal(self.outputs, self.inputs, scale=self.inputs**-0.5, dtype=self.dtype)
        levels = 2 ** BITS[self.encoding]
        codes = draw.integers(levels, self.outputs, self.inputs, dtype=torch.uint8)
        if self.encoding == "e4m3":
            codes[codes & 127 == 127] = 0  # NaN.
        shape = self.outputs, max(self.groups) + 1
        scales = (draw.uniform(*shape) + 0.5) / (_TYPICAL_NUMBER[self.encoding] * self.inputs**0.5)
        zeros = divisors = None
        if self.encoding.startswith("uint"):
            zeros = (draw.integers(levels, *shape) if self.has_zero_points else torch.full(shape, levels // 2)).short()
        if self.dtype == torch.float8_e4m3fn:  # As in NVFP4.
            divisors = (draw.uniform(self.outputs) + 1) * _LARGEST_FP8_SCALE / scales.max()
            scales *= divisors[:, None]
        return QuantizedWeight(self.encoding, codes, scales.to(self.dtype), torch.tensor(self.groups), zeros, divisors)
