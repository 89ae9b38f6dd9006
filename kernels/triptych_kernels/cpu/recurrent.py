"""A step's Gated DeltaNet, planned for the CPU kernels."""

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cpu import delta_rule
from triptych_kernels.cpu.memory import Arena, activations
from triptych_kernels.cpu.simd import LANES
from triptych_kernels.recurrent import DeltaHeads, DeltaWeights, RecurrentState, StateBatch


class CpuRecurrence:
    """A step's `RecurrentPlan`. `fields` is its record of `delta_rule.PLAN`, valid while this object lives."""

    def __init__(self, batch: StateBatch, heads: DeltaHeads, threads: int) -> None:
        self.num_tokens = int(batch.query_starts[-1])
        self._heads = heads
        self._threads = threads
        longest_first = np.argsort(-np.diff(batch.query_starts))
        arrays = longest_first, batch.query_starts, batch.read_slots, batch.write_slots
        self._arrays = [np.ascontiguousarray(array, np.int32) for array in arrays]
        self.fields = (
            delta_rule.task_function(), *(array.ctypes.data for array in self._arrays), len(longest_first),
            heads.key, heads.value, heads.key_dim, heads.value_dim, heads.conv_size,
            heads.conv_width, heads.input_width,
        )  # fmt: skip

    def __call__(self, projected: Tensor, weights: DeltaWeights, state: RecurrentState) -> Tensor:
        out = activations(self.num_tokens, self._heads.value_width)
        delta_rule.run(
            np.array([self.fields], delta_rule.PLAN), np.array([weight_fields(weights)], delta_rule.WEIGHTS),
            projected.numpy(), out, state.conv.numpy(), state.matrices.numpy(), self._threads,
        )  # fmt: skip
        return torch.from_numpy(out)


def weight_fields(weights: DeltaWeights) -> tuple[float, ...]:
    """Their record of `delta_rule.WEIGHTS`."""
    tensors = weights.conv, weights.rates, weights.dt_bias, weights.norm
    return *(tensor.data_ptr() for tensor in tensors), weights.eps


def new_state(slots: int, heads: DeltaHeads, arena: Arena) -> RecurrentState:
    """A matrix is [strips, rows, LANES], with zeros where its sides are not whole vectors."""
    strips = -(-heads.value_dim // LANES)
    rows = -(-heads.key_dim // LANES) * LANES
    conv = arena.empty((slots, heads.conv_size - 1, heads.conv_width), torch.float32)
    return RecurrentState(conv, arena.empty((slots, heads.value, strips, rows, LANES), torch.float32))
