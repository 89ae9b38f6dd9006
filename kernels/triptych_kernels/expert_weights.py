"""Reads a layer's experts, in each layout that checkpoints have, float or quantized.

- A module for each expert: `0.gate_proj`, `0.up_proj` and `0.down_proj`, stored like any other linear layer.
- Two tensors for all: `gate_up_proj` [experts, 2 * inner, width] and `down_proj` [experts, width, inner].
- The same two with each expert's matrix transposed, as Qwen3-VL-MoE was released.
- The same two as compressed-tensors' `gate_up_proj_packed` and `down_proj_packed`, as Gemma 4 has been quantized.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from triptych_kernels.experts import ExpertWeights
from triptych_kernels.interface import CannotLoad
from triptych_kernels.weights import Index, Weights


class ExpertsShape(NamedTuple):
    num_experts: int
    width: int  # Of a token's activations.
    inner: int  # Between an expert's two matmuls.


def read_experts(weights: Weights, module: str, shape: ExpertsShape, own: slice) -> Iterator[ExpertWeights]:
    """One expert at a time, with only the `own` part of its inner features."""
    is_fused = f"{module}.gate_up_proj" in weights or f"{module}.gate_up_proj_packed" in weights
    read = _read_fused if is_fused else _read_modules
    with weights.held_open():
        yield from read(weights, module, shape, own)


def _read_modules(weights: Weights, module: str, shape: ExpertsShape, own: slice) -> Iterator[ExpertWeights]:
    for expert in range(shape.num_experts):
        gate, up, down = (f"{module}.{expert}.{name}_proj" for name in ("gate", "up", "down"))
        weights.check_matrix(gate, (shape.inner, shape.width))
        weights.check_matrix(up, (shape.inner, shape.width))
        weights.check_matrix(down, (shape.width, shape.inner))
        for name in (gate, up, down):
            if weights.bias({name: ()}) is not None:
                raise CannotLoad(f"{name} has a bias, which experts may not have")
        yield _read_expert(weights, [(gate, (own,)), (up, (own,))], down, own)


def _read_fused(weights: Weights, module: str, shape: ExpertsShape, own: slice) -> Iterator[ExpertWeights]:
    count, width, inner = shape
    gate_up, down = f"{module}.gate_up_proj", f"{module}.down_proj"
    transposed = gate_up in weights and _is_transposed(weights, gate_up, down, shape)
    ups = slice(inner + own.start, inner + own.stop)
    for expert in range(count):
        view = _FusedExpert(weights, expert, count, transposed)
        view.check_matrix(gate_up, (2 * inner, width))
        view.check_matrix(down, (width, inner))
        yield _read_expert(view, [(gate_up, (own,)), (gate_up, (ups,))], down, own)


def _is_transposed(weights: Weights, gate_up: str, down: str, shape: ExpertsShape) -> bool:
    """One of the two matrices may be square, but never both, so together they tell which way they lie."""
    count, width, inner = shape
    stored = [weights.shape(gate_up), weights.shape(down)]
    needed = [[count, 2 * inner, width], [count, width, inner]]
    if stored not in (needed, [[count, width, 2 * inner], [count, inner, width]]):
        raise CannotLoad(f"{gate_up} and down_proj have the shapes {stored}, but the model needs {needed}")
    return stored != needed


def _read_expert(weights: Weights, gate_and_up: Sequence[tuple[str, Index]], down: str, own: slice) -> ExpertWeights:
    gate_up, *others = weights.matrices(gate_and_up)
    if others:
        raise CannotLoad(f"{gate_and_up[0][0]} and its up_proj are quantized differently, which experts may not be")
    return ExpertWeights(gate_up, *weights.matrices({down: (slice(None), own)}))


class _FusedExpert(Weights):
    """One expert of fused tensors, as modules: `down_proj_scale_inv[expert]` is `down_proj.weight_scale_inv`."""

    def __init__(self, whole: Weights, expert: int, count: int, transposed: bool) -> None:
        super().__init__([], whole.quantization)
        self._whole = whole
        self._expert = expert
        self._count = count
        self._transposed = transposed

    def __contains__(self, name: str) -> bool:
        return _fused(name) in self._whole

    def dtype(self, name: str) -> str:
        return self._whole.dtype(_fused(name))

    def shape(self, name: str) -> list[int]:
        stored = self._whole.shape(_fused(name))
        if stored[:1] != [self._count]:
            raise CannotLoad(f"{_fused(name)} has the shape {stored}, but the model has {self._count} experts")
        return stored[:0:-1] if self._transposed else stored[1:]

    def part(self, name: str, index: Index) -> Tensor:
        axes = len(self.shape(name))
        spans = (*index, *[slice(None)] * axes)[:axes]
        expert = slice(self._expert, self._expert + 1)
        (part,) = self._whole.part(_fused(name), (expert, *(spans[::-1] if self._transposed else spans)))
        return part.t() if self._transposed else part


def _fused(name: str) -> str:
    return name.replace("_proj.weight", "_proj")
