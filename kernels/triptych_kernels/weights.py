"""A checkpoint's modules: their matrices, float or quantized, and their biases."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from triptych_kernels import formats
from triptych_kernels.formats.matrix import MatrixPart, read_joined
from triptych_kernels.formats.tables import Module
from triptych_kernels.interface import CannotLoad
from triptych_kernels.quantized_weight import QuantizedWeight
from triptych_kernels.tensors import FLOATS, Index, Tensors, first_and_count

__all__ = ["Index", "Parts", "Weights", "listed"]

Parts = Mapping[str, Index] | Sequence[tuple[str, Index]]
"""Modules in order, each with a part of its weight. As pairs, a module may come more than once, with other rows."""

# Older transformers saved these, which follow from the config.
_DERIVED_BUFFERS = (".inv_freq", ".cos_cached", ".sin_cached", ".position_ids")


class Weights(Tensors):
    """`quantization` is what the checkpoint's config says. Which modules are quantized, their own tensors say."""

    def __init__(self, files: Iterable[Path], quantization: formats.Quantization | None = None) -> None:
        super().__init__(files)
        self.quantization = quantization

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self or formats.is_quantized(self, module)

    def matrix_shape(self, module: str) -> tuple[int, int]:
        """The outputs and inputs of a linear module."""
        if formats.is_quantized(self, module):
            return formats.open_matrix(self, module, self.quantization).shape
        return Module(self, module).matrix_shape("weight")

    def check_matrix(self, module: str, shape: tuple[int, int]) -> None:
        """Raises CannotLoad unless a linear module, float or quantized, has these outputs and inputs."""
        _check_shape(module, self.matrix_shape(module), shape)

    def shaped(self, name: str, *shape: int) -> Tensor:
        """A whole tensor. Raises CannotLoad unless it has this shape, since the kernels check no bounds."""
        _check_shape(name, self.shape(name), shape)
        return self[name]

    def matrices(self, parts: Parts) -> list[Tensor | QuantizedWeight]:
        """The given part of each module's weight, in order. Neighbours that are stored alike become one matrix."""
        opened = [(module, index, self._quantized_part(module, index)) for module, index in listed(parts)]
        matrices: list[Tensor | QuantizedWeight] = []
        for form, run in itertools.groupby(opened, lambda each: each[2] and each[2].form):
            if form:
                matrices.append(read_joined([part for _, _, part in run if part]))
            else:
                floats = [self.part(f"{module}.weight", index) for module, index, _ in run]
                matrices.append(torch.cat(floats) if len(floats) > 1 else floats[0])
        return matrices

    def bias(self, parts: Parts) -> Tensor | None:
        """That of the outputs of `matrices(parts)`. Zeros count as none: AutoGPTQ saved them for every layer."""
        if not any(f"{module}.bias" in self for module, _ in listed(parts)):
            return None
        bias = torch.cat([self._bias_part(module, index[:1]) for module, index in listed(parts)])
        return bias if not self.quantization or bias.any() else None

    def filters(self, module: str, shape: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of a convolution."""
        if formats.is_quantized(self, module):
            raise CannotLoad(f"the convolution {module} is quantized; only linear layers and embeddings may be")
        weight = self.shaped(f"{module}.weight", *shape)
        return weight, self.shaped(f"{module}.bias", len(weight)) if f"{module}.bias" in self else None

    def check_all_read(self, names: Iterable[str]) -> None:
        """Refuses a checkpoint with a part that the model left out, since its answers would be wrong."""
        needless = _DERIVED_BUFFERS + (formats.ACTIVATION_SCALES if self.quantization else ())
        if unread := [name for name in names if name not in self.read and not name.endswith(needless)]:
            raise CannotLoad(
                f"the checkpoint has tensors that its architecture does not use: {first_and_count(unread)}"
            )

    def _bias_part(self, module: str, index: Index) -> Tensor:
        outputs, _ = self.matrix_shape(module)
        if f"{module}.bias" not in self:
            return torch.zeros(outputs)[index]
        return self.part(Module(self, module).checked("bias", FLOATS, [outputs]), index)

    def _quantized_part(self, module: str, index: Index) -> MatrixPart | None:
        if not formats.is_quantized(self, module):
            return None
        return formats.open_matrix(self, module, self.quantization).part(index)


def listed(parts: Parts) -> Sequence[tuple[str, Index]]:
    return list(parts.items()) if isinstance(parts, Mapping) else parts


def _check_shape(name: str, stored: Sequence[int], needed: Sequence[int]) -> None:
    if list(stored) != list(needed):
        raise CannotLoad(f"{name} has the shape {list(stored)}, but the model needs {list(needed)}")
