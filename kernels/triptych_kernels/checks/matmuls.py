"""Checks of linear layers, experts and adapters.

A large weight repeats a prime number of rows or experts. The twin then computes only those, so a real model's shapes
take it little time and memory, and every output is still compared.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.checks.check import Check, Draw, replayed
from triptych_kernels.checks.matrix import Matrix
from triptych_kernels.experts import ExpertWeights, Routing
from triptych_kernels.interface import GATED, Activation, Kernels
from triptych_kernels.low_rank import Factors, LowRankLayer, LowRankModule
from triptych_kernels.packed_weight import MOST_FUSED_TOKENS

_DISTINCT_ROWS = 1021
_DISTINCT_EXPERTS = 7
# Backends choose their tiles by the number of tokens.
_LINEAR_TOKENS = (1, 20, 100, MOST_FUSED_TOKENS + 1)
_ADAPTER_TOKENS = (1, 20, 260)
_FEW_TOKENS = (1, 5)
_ROWS_OF_A_BUSY_EXPERT = 17


@dataclass(frozen=True)
class LinearCheck(Check):
    kernel = "linear"
    multiplies = True
    least_size = 1.0  # That of its sums. A layer may have one output, which is then near zero by chance.

    matrix: Matrix
    activation: Activation = "none"
    biased: bool = False
    exact: bool = False

    def __str__(self) -> str:
        shape = f"{self.matrix.inputs} to {self.matrix.outputs}, {self.matrix.storage}"
        return shape + ", bias" * self.biased + f", {self.activation}" * (self.activation != "none")

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        distinct, results = self._distinct()
        rows: Any = torch.cat([results, results + distinct.outputs // 2]) if self.activation in GATED else results
        bias = draw.normal(distinct.outputs)[rows] if self.biased else None
        layer = kernels.linear(distinct.random(draw)[rows], bias, self.activation, self.exact)
        for tokens in _LINEAR_TOKENS:
            yield layer(kernels.place(draw.normal(tokens, distinct.inputs)))
        x = kernels.place(draw.normal(3, distinct.inputs))
        residual = kernels.place(draw.normal(3, distinct.outputs)[:, results])
        layer(x, add_to=residual)
        yield residual
        yield layer(x, adapter_term=kernels.place(draw.normal(3, distinct.outputs)[:, rows]))

    def expected(self, twin: Kernels) -> Iterator[Tensor]:
        distinct, results = self._distinct()
        return (each[:, results] for each in replace(self, matrix=distinct).run(twin))

    def _distinct(self) -> tuple[Matrix, Tensor]:
        """The rows that are repeated, and which of their results each of the layer's is."""
        parts = 2 if self.activation in GATED else 1
        width = self.matrix.outputs // parts
        return replace(self.matrix, outputs=parts * min(width, _DISTINCT_ROWS)), torch.arange(width) % _DISTINCT_ROWS


@dataclass(frozen=True)
class RouterCheck(Check):
    kernel = "router"
    in_float32 = True

    count: int
    top_k: int
    normalize: bool

    def __str__(self) -> str:
        return f"{self.top_k} of {self.count} experts" + ", normalized" * self.normalize

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        """Each token's weight for every expert, since the chosen may come in any order."""
        draw = Draw()
        for tokens in _FEW_TOKENS:
            logits = (draw.uniform(tokens, self.count).argsort() - self.count // 2) / 16  # No two are equal.
            expert_ids, weights = kernels.route(kernels.place(logits), self.top_k, self.normalize)
            yield weights.new_zeros(logits.shape).scatter_(1, expert_ids, weights)


@dataclass(frozen=True)
class ExpertsCheck(Check):
    kernel = "experts"
    multiplies = True

    count: int
    top_k: int
    gate_up: Matrix
    down: Matrix
    activation: Activation = "swiglu"

    def __str__(self) -> str:
        shape = f"{self.top_k} of {self.count}, {self.gate_up.inputs} wide and {self.down.inputs} within"
        return f"{shape}, {self.gate_up.storage}, {self.activation}"

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        return self._run(kernels, self.count)

    def expected(self, twin: Kernels) -> Iterator[Tensor]:
        return self._run(twin, min(self.count, _DISTINCT_EXPERTS))

    def _run(self, kernels: Kernels, num_held: int) -> Iterator[Tensor]:
        draw = Draw()
        distinct = [ExpertWeights(self.gate_up.random(draw), self.down.random(draw)) for _ in range(_DISTINCT_EXPERTS)]
        experts = (distinct[number % len(distinct)] for number in range(num_held))
        bank = kernels.expert_bank(experts, num_held, self.activation)
        for tokens in (_ROWS_OF_A_BUSY_EXPERT * self.count // self.top_k, *_FEW_TOKENS):
            x = kernels.place(draw.normal(tokens, self.gate_up.inputs))
            expert_ids = draw.uniform(tokens, self.count).argsort()[:, : self.top_k] % num_held
            weights = draw.uniform(tokens, self.top_k) + 0.5
            routing = Routing(expert_ids.contiguous().to(kernels.device), weights.to(kernels.device))
            yield bank(x, routing)
        residual = kernels.place(draw.normal(*x.shape))
        bank(x, routing, add_to=residual)
        yield residual


@dataclass(frozen=True)
class AdapterCheck(Check):
    """Rows of the base and of two adapters, the second of half the rank."""

    kernel = "adapters"

    inputs: int
    outputs: tuple[int, ...]  # Of each module.
    rank: int
    is_table: bool = False

    def __str__(self) -> str:
        shape = f"{self.inputs} to {' + '.join(map(str, self.outputs))}, rank {self.rank}"
        return shape + ", of a table" * self.is_table

    def layer(self, draw: Draw) -> LowRankLayer:
        def factors(outputs: int, rank: int) -> Factors:
            a = draw.normal(rank, self.inputs, scale=1 if self.is_table else self.inputs**-0.5)
            return Factors(a, draw.normal(outputs, rank, scale=rank**-0.5), scale=0.75)

        ranks = {1: self.rank, 2: -(-self.rank // 2)}
        modules = [LowRankModule(size, {n: factors(size, rank) for n, rank in ranks.items()}) for size in self.outputs]
        return LowRankLayer(self.inputs, modules, self.is_table)

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        bank = kernels.adapter_bank(num_adapters=2, max_resident=2)
        term = bank.add(self.layer(draw))
        bank.finish()
        for tokens in _ADAPTER_TOKENS:
            if self.is_table:
                x = draw.integers(self.inputs, tokens).to(kernels.device)
            else:
                x = kernels.place(draw.normal(tokens, self.inputs))
            adapters = np.arange(1, tokens + 1, dtype=np.int64) % 3
            if kernels.replays and tokens > 1:
                plan = bank.plan(np.zeros_like(adapters))
                yield replayed(kernels.device, partial(term, x, plan), partial(bank.replan, plan, adapters))
            else:
                yield term(x, bank.plan(adapters))
