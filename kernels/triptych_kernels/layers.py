"""Kernels bound to a checkpoint's tensors, for towers and decoders alike."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from triptych_kernels.interface import Activation, CannotLoad, Kernels, Linear
from triptych_kernels.quantized_weight import QuantizedWeight
from triptych_kernels.weights import Parts, Weights


class Norm(Protocol):
    size: int

    def __call__(self, x: Tensor) -> Tensor: ...


class LayerNorm:
    def __init__(self, kernels: Kernels, weights: Weights, name: str, size: int, eps: float) -> None:
        self._weight = kernels.place(weights.shaped(f"{name}.weight", size))
        self._bias = kernels.place(weights.shaped(f"{name}.bias", size))
        self.size = size
        self._kernels = kernels
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._weight, self._bias, self._eps)


class RmsNorm:
    def __init__(self, kernels: Kernels, weights: Weights, name: str, size: int, eps: float) -> None:
        self._weight = kernels.place(weights.shaped(f"{name}.weight", size))
        self.size = size
        self._kernels = kernels
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)


def load_linear(
    kernels: Kernels,
    weights: Weights,
    parts: Parts,
    activation: Activation = "none",
    with_bias: bool = True,
    exact: bool = False,
) -> Linear:
    """One layer that gives the outputs of all these modules side by side, from the given part of each one's weight."""
    matrices = weights.matrices(parts)
    bias = weights.bias(parts)  # Every rank reads it, since a tensor that is left unread is an error.
    if len(matrices) == 1:
        return kernels.linear(matrices[0], bias if with_bias else None, activation, exact)
    return _SideBySide(kernels, matrices, bias if with_bias else None, activation)


class _SideBySide:
    """One layer of matrices that are stored too differently to be one matmul, such as a float and a quantized one.

    A last matmul, of zeros, takes their sums as an adapter's term. So the bias and the activation are the backend's.
    """

    def __init__(
        self,
        kernels: Kernels,
        matrices: Sequence[Tensor | QuantizedWeight],
        bias: Tensor | None,
        activation: Activation,
    ) -> None:
        self._matmuls = [kernels.linear(matrix) for matrix in matrices]
        outputs = sum(len(matrix if isinstance(matrix, Tensor) else matrix.codes) for matrix in matrices)
        self._finish = kernels.linear(torch.zeros(outputs, 1), bias, activation)

    def __call__(self, x: Tensor, add_to: Tensor | None = None, adapter_term: Tensor | None = None) -> Tensor:
        sums = torch.hstack([matmul(x) for matmul in self._matmuls])
        return self._finish(x.new_zeros(len(x), 1), add_to, sums if adapter_term is None else sums.add_(adapter_term))


def load_table(kernels: Kernels, weights: Weights, module: str, rows: slice) -> Callable[[Tensor], Tensor]:
    """A lookup in these rows of an embedding table. The table is not widened, but only what is read."""
    (table,) = weights.matrices({module: (rows,)})
    if isinstance(table, Tensor):
        placed = kernels.place_table(table)
        return lambda indices: placed.index_select(0, indices).to(kernels.dtype)
    if table.encoding == "e2m1":
        raise CannotLoad(f"the embedding table {module} is in NVFP4; only linear layers may be")
    by_row = {"codes": table.codes, "scales": table.scales, "zeros": table.zeros}
    fields = {name: field.to(kernels.device) for name, field in by_row.items() if field is not None}
    look_up = functools.partial(QuantizedWeight, table.encoding, groups=table.groups.to(kernels.device))

    def quantized_rows(indices: Tensor) -> Tensor:
        return look_up(**{name: field[indices] for name, field in fields.items()}).dequantized().to(kernels.dtype)

    return quantized_rows


def gated(layer: Linear, gate: Tensor) -> Linear:
    """The layer with its outputs scaled by tanh(gate). Folding that into a 16-bit weight would round it."""
    share = gate.float().tanh().item()

    def scaled(x: Tensor, add_to: Tensor | None = None, adapter_term: Tensor | None = None) -> Tensor:
        y = layer(x, None, adapter_term)
        return y.mul_(share) if add_to is None else add_to.add_(y, alpha=share)

    return scaled
