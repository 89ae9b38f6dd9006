"""The low-rank Triton kernels behind the common interface: launch shapes and the plan of a batch."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import triton
from torch import Tensor

from triptych_kernels.adapter_slots import ALIGNMENT, AdapterSlots
from triptych_kernels.cuda import low_rank
from triptych_kernels.interface import Kernels
from triptych_kernels.low_rank import AdapterPlan, LowRankLayer, LowRankTerm, RowAdapters, group_rows
from triptych_kernels.reference.low_rank import ReferenceBank, ReferenceTerm, SlottedFactors

_FEW_TOKENS = 256  # Up to here groups are short, and the inputs are split so that there are programs enough.
_SHORT_GROUP = 16
_TALL_GROUP = 64
_MAX_SPLITS = 8
_INPUTS_PER_SPLIT = 256
_DEPTH_BYTES = 256
_COLUMNS = 128
_RANK_BLOCKS = (16, 32, 64)
_UNADAPTED = SlottedFactors(offset=0, rank=0, scale=0.0)


@dataclass(frozen=True)
class _Plan(AdapterPlan):
    groups: Tensor  # As `low_rank` describes them.


class TritonTerm(ReferenceTerm):
    """A `LowRankTerm` of two launches, whatever the rows and their adapters."""

    def __init__(self, layer: LowRankLayer, slots: AdapterSlots, num_adapters: int, device: torch.device) -> None:
        super().__init__(layer, slots)
        entries = [
            (module, module.factors.get(adapter, _UNADAPTED))
            for module in self.modules
            for adapter in range(num_adapters + 1)
        ]
        table = [(factors.offset, factors.rank, module.first_output, module.outputs) for module, factors in entries]
        self._factors = torch.tensor(table, device=device)
        self._scales = torch.tensor([factors.scale for _, factors in entries], dtype=torch.float32, device=device)
        self._widest = max(module.outputs for module in self.modules)
        rank = max(factors.rank for _, factors in entries)
        ranks = next((block for block in _RANK_BLOCKS if block >= rank), _RANK_BLOCKS[-1])
        self.constants = {
            "INPUTS": self.inputs,
            "MODULES": len(self.modules),
            "ADAPTERS": num_adapters + 1,
            "MAX_RANK": rank + -rank % ranks,
            "RANKS": ranks,
            "ALIGNMENT": math.gcd(ALIGNMENT, self.inputs, *(module.outputs for module in self.modules)),
        }

    def __call__(self, x: Tensor, plan: AdapterPlan) -> Tensor:
        assert isinstance(plan, _Plan)
        tokens = len(x)
        modules = len(self.modules)
        max_rank = self.constants["MAX_RANK"]
        splits_inputs = tokens <= _FEW_TOKENS and not self.is_table
        splits = min(_MAX_SPLITS, triton.cdiv(self.inputs, _INPUTS_PER_SPLIT)) if splits_inputs else 1
        constants = self.constants | {"ROWS": _group_size(tokens), "SPLITS": splits}
        weights = self._slots.memory
        shrunk = weights.new_empty((splits, tokens, modules, max_rank), dtype=torch.float32)
        term = weights.new_empty(tokens, self.outputs)
        low_rank.shrink[len(plan.groups), modules * max_rank // constants["RANKS"], splits](
            x, weights, plan.groups, self._factors, shrunk, tokens,
            IS_TABLE=self.is_table, DEPTH=_DEPTH_BYTES // weights.element_size(), **constants, num_stages=3,
        )  # fmt: skip
        low_rank.expand[len(plan.groups), triton.cdiv(self._widest, _COLUMNS), modules](
            shrunk, weights, plan.groups, self._factors, self._scales, term, tokens,
            OUTPUTS=self.outputs, COLUMNS=_COLUMNS, **constants, num_stages=1,
        )  # fmt: skip
        return term


class TritonBank(ReferenceBank):
    def __init__(self, kernels: Kernels, num_adapters: int, max_resident: int) -> None:
        super().__init__(kernels, num_adapters, max_resident)
        self._device = kernels.device
        self._one_of_each_shape: dict[tuple[int, ...], TritonTerm] = {}

    def add(self, layer: LowRankLayer) -> LowRankTerm:
        term = TritonTerm(layer, self.slots, self.num_adapters, self._device)
        self._one_of_each_shape[term.outputs, term.is_table, *term.constants.values()] = term
        return term

    def finish(self) -> None:
        super().finish()
        for tokens in (1, _FEW_TOKENS + 1) if self._device.type == "cuda" else ():  # The interpreter compiles nothing.
            plan = self.plan(np.zeros(tokens, np.int64))
            ids = torch.zeros(tokens, dtype=torch.int64, device=self._device)
            for term in self._one_of_each_shape.values():
                term(ids if term.is_table else self.slots.memory.new_zeros(tokens, term.inputs), plan)

    def plan(self, adapters: RowAdapters) -> AdapterPlan:
        return _Plan(self._groups(adapters))

    def replan(self, planned: AdapterPlan, adapters: RowAdapters) -> None:
        assert isinstance(planned, _Plan)
        planned.groups.copy_(self._groups(adapters))

    def _groups(self, adapters: RowAdapters) -> Tensor:
        """Empty groups pad them to the most that so many rows can have."""
        size = _group_size(len(adapters))
        owners, rows = group_rows(adapters, size)
        groups = np.full((min(len(adapters), len(adapters) // size + self.max_resident + 1), 2 + size), -1)
        groups[:, :2] = 0
        groups[: len(owners)] = np.column_stack([owners, self.slots.starts(owners.tolist()), rows])
        return self._upload(torch.from_numpy(groups))


def _group_size(tokens: int) -> int:
    return _SHORT_GROUP if tokens <= _FEW_TOKENS else _TALL_GROUP
