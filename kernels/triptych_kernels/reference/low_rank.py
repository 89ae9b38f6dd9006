"""The plain PyTorch twin of the low-rank kernels. It takes a few operations for each adapter, however many rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.adapter_slots import AdapterSlots
from triptych_kernels.interface import Kernels
from triptych_kernels.low_rank import AdapterBank, AdapterPlan, LowRankLayer, LowRankTerm, RowAdapters


class SlottedFactors(NamedTuple):
    """One adapter's factors for one module, in its slot: A as [rank, inputs], and then B as [rank, outputs]."""

    offset: int
    rank: int
    scale: float


class SlottedModule(NamedTuple):
    first_output: int
    outputs: int
    factors: dict[int, SlottedFactors]  # By adapter.


class _AdapterRows(NamedTuple):
    adapter: int
    start: int  # Of its weights.
    rows: Tensor


@dataclass(frozen=True)
class _Plan(AdapterPlan):
    adapters: Sequence[_AdapterRows]


class ReferenceTerm:
    """A `LowRankTerm` that gathers each adapter's rows and multiplies them with torch."""

    def __init__(self, layer: LowRankLayer, slots: AdapterSlots) -> None:
        self.inputs = layer.inputs
        self.outputs = layer.outputs
        self.is_table = layer.is_table
        self.modules = []
        self._slots = slots
        for module, first_output in layer.with_first_outputs():
            slotted = {}
            for adapter, factors in module.factors.items():
                offset = slots.append(adapter, torch.cat([factors.a.flatten(), factors.b.T.flatten()]))
                slotted[adapter] = SlottedFactors(offset, factors.rank, factors.scale)
            self.modules.append(SlottedModule(first_output, module.outputs, slotted))

    def __call__(self, x: Tensor, plan: AdapterPlan) -> Tensor:
        assert isinstance(plan, _Plan)
        term = self._slots.memory.new_zeros(len(x), self.outputs)
        for adapter, start, rows in plan.adapters:
            own = x.index_select(0, rows)
            for module in self.modules:
                if factors := module.factors.get(adapter):
                    a, b = self._matrices(start, factors, module.outputs)
                    shrunk = a.T.index_select(0, own) if self.is_table else own @ a.T
                    columns = term.narrow(1, module.first_output, module.outputs)
                    columns.index_copy_(0, rows, (shrunk @ b).mul_(factors.scale))
        return term

    def _matrices(self, start: int, factors: SlottedFactors, outputs: int) -> list[Tensor]:
        sizes = [factors.rank * self.inputs, factors.rank * outputs]
        both = self._slots.memory.narrow(0, start + factors.offset, sum(sizes))
        return [each.view(factors.rank, -1) for each in both.split_with_sizes(sizes)]


class ReferenceBank(AdapterBank):
    """Keeps the weights in slots, in the type of the activations."""

    def __init__(self, kernels: Kernels, num_adapters: int, max_resident: int) -> None:
        super().__init__(num_adapters, max_resident)
        self.slots = AdapterSlots(kernels.device, kernels.dtype)
        self._upload: Callable[[Tensor], Tensor] = kernels.upload

    def add(self, layer: LowRankLayer) -> LowRankTerm:
        return ReferenceTerm(layer, self.slots)

    def finish(self) -> None:
        self.slots.allocate(self.max_resident)

    def plan(self, adapters: RowAdapters) -> AdapterPlan:
        present, counts = (each.tolist() for each in np.unique(adapters, return_counts=True))
        rows = self._upload(torch.from_numpy(np.argsort(adapters, kind="stable"))).split_with_sizes(counts)
        found = map(_AdapterRows, present, self.slots.starts(present), rows)
        return _Plan([each for each in found if each.adapter])
