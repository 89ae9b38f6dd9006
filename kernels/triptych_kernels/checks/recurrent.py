"""The check of Gated DeltaNet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from triptych_kernels.checks.check import Check, Draw, replayed
from triptych_kernels.interface import Kernels
from triptych_kernels.recurrent import NO_SLOT, DeltaHeads, DeltaWeights, StateBatch


@dataclass(frozen=True)
class DeltaNetCheck(Check):
    """Three steps. A state's layout is the backend's, so the results of the next step are what checks it."""

    kernel = "Gated DeltaNet"

    heads: DeltaHeads

    def __str__(self) -> str:
        return f"{self.heads.value} heads of {self.heads.key_dim} by {self.heads.value_dim}, {self.heads.key} key heads"

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        weights = random_delta_weights(kernels, self.heads, draw)
        state = kernels.new_state(3, self.heads)
        state.conv.fill_(np.nan)
        state.matrices.fill_(np.nan)
        for batch in (state_batch([70, 1], [NO_SLOT] * 2, [0, 1]), state_batch([1, 5], [0, 1], [0, 2])):
            projected = kernels.place(draw.normal(int(batch.query_starts[-1]), self.heads.input_width))
            yield kernels.plan_recurrent(batch, self.heads)(projected, weights, state)

        decodes = state_batch([1, 1], [2, 0], [2, 0])
        projected = kernels.place(draw.normal(2, self.heads.input_width))
        if kernels.replays:
            plan = kernels.plan_recurrent(state_batch([1, 1], [NO_SLOT] * 2, [NO_SLOT] * 2), self.heads)
            work = partial(plan, projected, weights, state)
            yield replayed(kernels.device, work, partial(kernels.replan_recurrent, plan, decodes))
        else:
            yield kernels.plan_recurrent(decodes, self.heads)(projected, weights, state)


def state_batch(tokens: Sequence[int], read_slots: Sequence[int], write_slots: Sequence[int]) -> StateBatch:
    query_starts = np.cumsum([0, *tokens], dtype=np.int32)
    return StateBatch(query_starts, np.array(read_slots, np.int32), np.array(write_slots, np.int32))


def random_delta_weights(kernels: Kernels, heads: DeltaHeads, draw: Draw) -> DeltaWeights:
    """Their states decay slowly, so that early tokens show in late results."""
    conv = draw.uniform(heads.conv_size, heads.conv_width)
    tensors = conv, draw.uniform(heads.value) / 10, draw.uniform(heads.value), draw.uniform(heads.value_dim) + 0.5
    conv, rates, dt_bias, norm = (tensor.to(kernels.device) for tensor in tensors)
    return DeltaWeights(conv, rates, dt_bias, norm, eps=1e-3)
