"""The check of layers that a backend joins into one call, as the CPU's fused loop does."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from triptych_kernels.checks.attention import filled_cache
from triptych_kernels.checks.check import Check, Draw
from triptych_kernels.checks.matmuls import AdapterCheck
from triptych_kernels.checks.matrix import Matrix
from triptych_kernels.checks.recurrent import random_delta_weights, state_batch
from triptych_kernels.experts import ExpertWeights
from triptych_kernels.interface import Activation, Heads, Kernels, Layer, Linear
from triptych_kernels.low_rank import AdapterBank, AdapterPlan
from triptych_kernels.paged_batch import PAGE, PagedBatch
from triptych_kernels.recurrent import NO_SLOT, DeltaHeads

_INNER = 96
_EPS = 1e-3
_CACHED = (0, 40)
_NEW = (20, 1)


class _Kind(NamedTuple):
    """The key of a layer's plan and of its cache."""

    heads: Heads | DeltaHeads


class _Batch(NamedTuple):
    plans: Mapping[_Kind, Any]
    kv_caches: Mapping[_Kind, Any]
    adapters: AdapterPlan | None


@dataclass(frozen=True)
class FusedCheck(Check):
    """Made-up layers that have, between them, each operation of the loop."""

    kernel = "fused loop"
    multiplies = True
    caches = True

    width: int
    heads: Heads
    delta_heads: DeltaHeads | None = None
    has_experts: bool = False
    adapted: bool = False

    def __str__(self) -> str:
        parts = ", Gated DeltaNet" * bool(self.delta_heads) + ", experts" * self.has_experts
        return f"{self.width} wide: attention, MLP{parts}" + ", adapters" * self.adapted

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        parts = _Layers(kernels, draw, self.width)
        bank = kernels.adapter_bank(num_adapters=2, max_resident=2) if self.adapted else None
        layers = [parts.attention(self.heads), parts.mlp(bank), *([parts.experts()] if self.has_experts else [])]
        cache, tables = filled_cache(kernels, self.heads, draw, _CACHED, room=max(_NEW))
        paged = PagedBatch.build(list(zip(_CACHED, _NEW, (table.tolist() for table in tables), strict=True)), PAGE)
        plans: dict[_Kind, Any] = {_Kind(self.heads): kernels.plan(paged, self.heads)}
        caches: dict[_Kind, Any] = {_Kind(self.heads): cache}
        if delta := self.delta_heads:
            layers.append(parts.delta_net(delta))
            plans[_Kind(delta)] = kernels.plan_recurrent(state_batch(_NEW, [NO_SLOT] * 2, [0, 1]), delta)
            caches[_Kind(delta)] = kernels.new_state(2, delta)
        if bank:
            bank.finish()

        tokens = sum(_NEW)
        hidden = kernels.place(draw.normal(tokens, self.width))
        inputs = {
            "rotation": draw.rotation(tokens, self.heads.rotated_dim).to(kernels.device),
            "factors": kernels.place(draw.normal(tokens, _INNER)),
        }
        batch = _Batch(plans, caches, bank.plan(np.arange(tokens, dtype=np.int64) % 3) if bank else None)
        kernels.fuse(layers, self.width)(hidden, inputs, batch)
        yield hidden


class _Layers:
    """Builds layers of random weights."""

    def __init__(self, kernels: Kernels, draw: Draw, width: int) -> None:
        self._kernels = kernels
        self._draw = draw
        self._width = width

    def attention(self, heads: Heads) -> Layer:
        """It attends twice, the second time as a layer that shares the cache."""
        kernels = self._kernels
        norm = self._weight(self._width)
        head_norms = self._weight(heads.query + heads.kv, heads.dim) * (heads.score_scale * heads.dim**0.5) ** -0.5
        qkv_proj = self._linear(heads.qkv_width, self._width)
        gate_proj = self._linear(heads.query_width, self._width)
        o_proj = self._linear(self._width, heads.query_width)
        q_proj = self._linear(heads.query_width, self._width)

        def layer(hidden: Tensor, inputs: Any, batch: Any) -> None:
            plan, cache = batch.plans[_Kind(heads)], batch.kv_caches[_Kind(heads)]
            x = kernels.rms_norm(hidden, norm, _EPS)
            qkv = kernels.rms_norm_heads(qkv_proj(x), head_norms, _EPS)
            mixed = plan.attend(plan.rotate_and_store(qkv, inputs["rotation"], cache), cache)
            mixed.add_(plan.attend(plan.rotate(q_proj(x).mul_(heads.dim**-0.5), inputs["rotation"]), cache))
            o_proj(kernels.sigmoid_gate(mixed, gate_proj(x)), hidden)

        return layer

    def mlp(self, bank: AdapterBank | None) -> Layer:
        kernels = self._kernels
        norm, bias = self._weight(2, self._width)
        gate_up_proj = self._linear(2 * _INNER, self._width, "swiglu")
        down_proj = self._linear(self._width, _INNER)
        term = bank.add(AdapterCheck(self._width, (_INNER, _INNER), rank=8).layer(self._draw)) if bank else None

        def layer(hidden: Tensor, inputs: Any, batch: Any) -> None:
            x = kernels.layer_norm(hidden, norm, bias, _EPS)
            inner = gate_up_proj(x, None, term(x, batch.adapters) if term and batch.adapters else None)
            down_proj(inner.mul_(inputs["factors"]).mul_(0.25), hidden)

        return layer

    def experts(self, count: int = 3) -> Layer:
        """A token takes them all, so that no rounding changes its choice."""
        kernels = self._kernels
        matrices = Matrix(2 * _INNER, self._width), Matrix(self._width, _INNER)
        weights = [ExpertWeights(*(matrix.random(self._draw) for matrix in matrices)) for _ in range(count)]
        bank = kernels.expert_bank(weights, count, "swiglu")
        router = self._linear(count, self._width)
        norm = self._weight(self._width)

        def layer(hidden: Tensor, inputs: Any, batch: Any) -> None:
            x = kernels.rms_norm(hidden, norm, _EPS)
            bank(x, kernels.route(router(x), count, True), hidden)

        return layer

    def delta_net(self, heads: DeltaHeads) -> Layer:
        weights = random_delta_weights(self._kernels, heads, self._draw)
        in_proj = self._linear(heads.input_width, self._width)
        out_proj = self._linear(self._width, heads.value_width)

        def layer(hidden: Tensor, inputs: Any, batch: Any) -> None:
            out_proj(batch.plans[_Kind(heads)](in_proj(hidden), weights, batch.kv_caches[_Kind(heads)]), hidden)

        return layer

    def _weight(self, *shape: int) -> Tensor:
        return self._kernels.place(self._draw.normal(*shape))

    def _linear(self, outputs: int, inputs: int, activation: Activation = "none") -> Linear:
        return self._kernels.linear(Matrix(outputs, inputs).random(self._draw), None, activation)
