"""The plain kernels behind the common interface. Tests compare the other backends with them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.experts import ExpertBank, ExpertWeights, Routing
from triptych_kernels.interface import (
    Activation,
    DenseAttention,
    Heads,
    Kernels,
    KvCache,
    Linear,
    PagedAttention,
    Run,
)
from triptych_kernels.low_rank import AdapterBank
from triptych_kernels.packed_weight import PackedWeight
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch
from triptych_kernels.quantization import round_to_int8
from triptych_kernels.quantized_weight import QuantizedWeight
from triptych_kernels.recurrent import DeltaHeads, RecurrentPlan, RecurrentState, StateBatch
from triptych_kernels.reference import attention
from triptych_kernels.reference.experts import ReferenceExperts, route
from triptych_kernels.reference.low_rank import ReferenceBank
from triptych_kernels.reference.recurrent import ReferenceRecurrence, new_state

_WIDENED_AT_ONCE = 1 << 24  # Of a quantized weight's elements.
_ALIGNED_OUTPUTS = 64


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up


def geglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.gelu(gate, approximate="tanh") * up


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "swiglu": swiglu,
    "geglu": geglu,
}


@dataclass(frozen=True)
class TorchLinear:
    """A `Linear` that torch multiplies."""

    weight: Tensor | PackedWeight
    bias: Tensor | None
    activate: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, add_to: Tensor | None = None, adapter_term: Tensor | None = None) -> Tensor:
        if isinstance(self.weight, Tensor):
            sums = functional.linear(x, self.weight, self.bias)
        else:
            sums = self._multiply_packed(self.weight.columns_of(x), self.weight)
        y = self.activate(sums if adapter_term is None else sums.add_(adapter_term))
        return y if add_to is None else add_to.add_(y)

    def _multiply_packed(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Widens some outputs' weights at a time."""
        sums = x.new_empty(len(x), weight.outputs)
        height = max(1, _WIDENED_AT_ONCE // (weight.columns * _ALIGNED_OUTPUTS)) * _ALIGNED_OUTPUTS
        for first in range(0, weight.outputs, height):
            outputs = slice(first, min(first + height, weight.outputs))
            multiply = torch.mm if self.bias is None else functools.partial(torch.addmm, self.bias[outputs])
            multiply(x, self._widen(weight, outputs, x.dtype).T, out=sums[:, outputs])
        return sums

    def _widen(self, weight: PackedWeight, outputs: slice, dtype: torch.dtype) -> Tensor:
        return weight.widened(outputs, dtype)


class ReferenceKernels(Kernels):
    """The backend of plain PyTorch operations."""

    name = "reference"
    attends_in_place = False
    _activations = ACTIVATIONS
    _linear = TorchLinear
    _rotate_heads = staticmethod(attention.rotate_heads)

    def __init__(
        self, device: torch.device, dtype: torch.dtype, int8: bool = False, kv_dtype: torch.dtype | None = None
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        self._int8 = int8

    def linear(
        self,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        activation: Activation = "none",
        exact: bool = False,
    ) -> Linear:
        weight = weight if exact else self._rounded(weight)
        placed = self.place(weight) if isinstance(weight, Tensor) else self._packed(weight)
        placed_bias = None if bias is None else self.place(bias)
        return self._linear(placed, placed_bias, self._activations[activation])

    def _packed(self, weight: QuantizedWeight) -> PackedWeight:
        return PackedWeight.of(weight).to(self.device)

    def _rounded(self, weight: Tensor | QuantizedWeight) -> Tensor | QuantizedWeight:
        return round_to_int8(weight.to(self.device)) if self._int8 and isinstance(weight, Tensor) else weight

    def expert_bank(self, experts: Iterable[ExpertWeights], count: int, activation: Activation) -> ExpertBank:
        return ReferenceExperts(self, experts, activation)

    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        return route(logits, top_k, normalize)

    def adapter_bank(self, num_adapters: int, max_resident: int) -> AdapterBank:
        return ReferenceBank(self, num_adapters, max_resident)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (normed.to(weight.dtype) * weight).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> Tensor:
        heads = x[:, : weights.numel()].unflatten(1, weights.shape)
        heads.copy_(ReferenceKernels.rms_norm(self, heads, weights, eps))
        return x

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x.mul_(gates.sigmoid())

    def new_cache(self, pages: int, heads: Heads) -> KvCache:
        both = torch.empty(2, pages, heads.kv, PAGE, heads.dim, device=self.device, dtype=self.kv_dtype)
        return KvCache(both[0], both[1])

    def store(self, kv: Tensor, slots: Integers, cache: KvCache) -> None:
        places = self.upload(torch.from_numpy(slots)).long()
        keys, values = kv.unflatten(1, (2, cache.keys.shape[1], -1)).unbind(1)
        attention.write(cache.keys, places, keys, cache.key_scale)
        attention.write(cache.values, places, values, cache.value_scale)

    def stored_keys(self, cache: KvCache, pages: Tensor, head: int) -> Tensor:
        return cache.keys[pages, head].float().flatten(0, 1) * cache.key_scale

    def plan(self, batch: PagedBatch, heads: Heads) -> PagedAttention:
        return attention.ReferenceAttention(batch, heads, self.upload)

    def new_state(self, slots: int, heads: DeltaHeads) -> RecurrentState:
        return new_state(slots, heads, self.device)

    def plan_recurrent(self, batch: StateBatch, heads: DeltaHeads) -> RecurrentPlan:
        return ReferenceRecurrence(batch, heads, self.device)

    def plan_dense(self, runs: Sequence[Run], heads: Heads) -> DenseAttention:
        return functools.partial(attention.dense_attention, runs, heads, self._rotate_heads)
