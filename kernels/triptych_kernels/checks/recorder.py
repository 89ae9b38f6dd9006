"""Finds out which kernels a model uses, and at which shapes, by standing in for its backend."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from triptych_kernels.checks.attention import DenseAttentionCheck
from triptych_kernels.checks.check import Check
from triptych_kernels.checks.matmuls import AdapterCheck, ExpertsCheck, LinearCheck, RouterCheck
from triptych_kernels.checks.matrix import Matrix
from triptych_kernels.checks.norms import GateCheck, HeadNormCheck, LayerNormCheck, RmsNormCheck
from triptych_kernels.experts import ExpertBank, ExpertWeights, Routing
from triptych_kernels.interface import GATED, Activation, DenseAttention, Heads, Linear, Run
from triptych_kernels.low_rank import AdapterBank, LowRankLayer, LowRankTerm
from triptych_kernels.quantized_weight import QuantizedWeight
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.reference.low_rank import ReferenceBank


class Recorder(ReferenceKernels):
    """A backend that notes a check for each call. It reads no matrix, so those need no memory, and gives zeros.

    It notes no attention over a cache and no recurrence, which a decoder's cache spec states better than a step shows.
    """

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.checks: list[Check] = []  # With repeats.

    def place_table(self, table: Tensor) -> Tensor:
        return torch.zeros(()).expand(table.shape)

    def linear(
        self,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        activation: Activation = "none",
        exact: bool = False,
    ) -> Linear:
        self.checks.append(LinearCheck(Matrix.of(weight), activation, bias is not None, exact))
        width = weight.shape[0] // (2 if activation in GATED else 1)

        def layer(x: Tensor, add_to: Tensor | None = None, adapter_term: Tensor | None = None) -> Tensor:
            return x.new_zeros(len(x), width) if add_to is None else add_to

        return layer

    def expert_bank(self, experts: Iterable[ExpertWeights], count: int, activation: Activation) -> ExpertBank:
        gate_up, down = map(Matrix.of, next(iter(experts)))

        def bank(x: Tensor, routing: Routing, add_to: Tensor | None = None) -> Tensor:
            self.checks.append(ExpertsCheck(count, routing.expert_ids.shape[1], gate_up, down, activation))
            return torch.zeros_like(x) if add_to is None else add_to

        return bank

    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        self.checks.append(RouterCheck(logits.shape[1], top_k, normalize))
        return super().route(logits, top_k, normalize)

    def adapter_bank(self, num_adapters: int, max_resident: int) -> AdapterBank:
        return _RecordingBank(self, num_adapters, max_resident)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        self.checks.append(RmsNormCheck(len(weight)))
        return torch.zeros_like(x)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        self.checks.append(LayerNormCheck(len(weight)))
        return torch.zeros_like(x)

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> Tensor:
        self.checks.append(HeadNormCheck(x.shape[1], *weights.shape))
        return x

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        self.checks.append(GateCheck(x.shape[1], gates.shape[1]))
        return x

    def plan_dense(self, runs: Sequence[Run], heads: Heads) -> DenseAttention:
        def attend(qkv: Tensor, rotation: Tensor | None = None) -> Tensor:
            self.checks.append(DenseAttentionCheck(heads, rotated=rotation is not None))
            return qkv.new_zeros(len(qkv), heads.query_width)

        return attend


class _RecordingBank(ReferenceBank):
    def __init__(self, recorder: Recorder, num_adapters: int, max_resident: int) -> None:
        super().__init__(recorder, num_adapters, max_resident)
        self._checks = recorder.checks

    def add(self, layer: LowRankLayer) -> LowRankTerm:
        rank = max(factors.rank for module in layer.modules for factors in module.factors.values())
        outputs = tuple(module.outputs for module in layer.modules)
        self._checks.append(AdapterCheck(layer.inputs, outputs, rank, layer.is_table))
        return super().add(layer)
