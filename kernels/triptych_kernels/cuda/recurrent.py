"""A step's Gated DeltaNet, planned for the Triton kernels."""

from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from triptych_kernels.cuda import delta_rule
from triptych_kernels.cuda.launch import PlanArrays, Upload, dot_width
from triptych_kernels.interface import CannotLoad
from triptych_kernels.paged_batch import Integers
from triptych_kernels.recurrent import DeltaHeads, DeltaWeights, RecurrentState, StateBatch

_CHUNK = 32  # Its float32 tiles fit the 99 KiB of shared memory that consumer cards have.
_SCANNED_COLUMNS = 32
_CHANNELS = 128
# Of the products of float32 tiles. Over a run of equal keys, TF32's errors add up to more than float16's rounding.
_PRECISIONS = {torch.float32: "ieee", torch.float16: "tf32x3", torch.bfloat16: "tf32"}


class TritonRecurrence:
    """A step's `RecurrentPlan`. Decodes take two launches, and prefills four."""

    def __init__(self, batch: StateBatch, heads: DeltaHeads, upload: Upload) -> None:
        if heads.conv_size > _CHUNK:
            raise CannotLoad(f"the Triton kernels convolve over at most {_CHUNK} tokens, not {heads.conv_size}")
        self._heads = heads
        counts = list(enumerate(np.diff(batch.query_starts).tolist()))
        decodes = [(i, 0) for i, count in counts if count == 1]
        prefills = [(i, 0) for i, count in counts if count > 1]
        chunks = [(i, first) for i, count in counts if count > 1 for first in range(0, count, _CHUNK)]
        self._tasks = [np.array(tasks, np.int32) for tasks in (decodes, prefills, chunks)]
        self._decode_count, self._prefill_count, self._chunk_count = map(len, self._tasks)
        self._arrays = PlanArrays([*self._tasks, *_arrays(batch)], upload)
        self._decodes, self._prefills, self._chunks, self._starts, *self._slots = self._arrays.tensors

    def replan(self, batch: StateBatch) -> None:
        self._arrays.overwrite([*self._tasks, *_arrays(batch)])

    def __call__(self, projected: Tensor, weights: DeltaWeights, state: RecurrentState) -> Tensor:
        mixed = projected.new_empty(len(projected), self._heads.conv_width)
        out = projected.new_empty(len(projected), self._heads.value_width)
        if self._decode_count:
            self._convolve(projected, weights, state, mixed, self._decodes, self._decode_count, 1)
            self._decode(projected, weights, state, mixed, out)
        if self._prefill_count:
            self._convolve(projected, weights, state, mixed, self._chunks, self._chunk_count, _CHUNK)
            self._prefill(projected, weights, state, mixed, out)
        return out

    def _convolve(
        self, projected: Tensor, weights: DeltaWeights, state: RecurrentState, mixed: Tensor, tasks: Tensor, count: int,
        chunk: int,
    ) -> None:  # fmt: skip
        heads = self._heads
        delta_rule.convolve[count, triton.cdiv(heads.conv_width, _CHANNELS)](
            projected, weights.conv, state.conv, mixed, tasks, self._starts, *self._slots,
            INPUT_WIDTH=heads.input_width, CONV_WIDTH=heads.conv_width, CONV_SIZE=heads.conv_size,
            PADDED_CONV_SIZE=triton.next_power_of_2(heads.conv_size), CHUNK=chunk, CHANNELS=_CHANNELS,
        )  # fmt: skip

    def _decode(
        self, projected: Tensor, weights: DeltaWeights, state: RecurrentState, mixed: Tensor, out: Tensor
    ) -> None:
        heads = self._heads
        delta_rule.decode[self._decode_count, heads.value](
            projected, mixed, weights.rates, weights.dt_bias, weights.norm, state.matrices, out,
            self._decodes, self._starts, *self._slots, weights.eps,
            **_shape(heads), CONV_WIDTH=heads.conv_width, PADDED_VALUE_DIM=dot_width(heads.value_dim), num_warps=4,
        )  # fmt: skip

    def _prefill(
        self, projected: Tensor, weights: DeltaWeights, state: RecurrentState, mixed: Tensor, out: Tensor
    ) -> None:
        heads = self._heads
        precision = _PRECISIONS[projected.dtype]
        inputs = projected, mixed, weights.rates, weights.dt_bias
        solved = projected.new_empty(len(projected), heads.value, 2, _CHUNK, dtype=torch.float32)
        reads = solved.new_empty(out.shape)
        delta_rule.solve_chunks[self._chunk_count, heads.value](
            *inputs, solved, self._chunks, self._starts, **_shape(heads), CHUNK=_CHUNK, PRECISION=precision,
            num_warps=1 if precision == "tf32" else 4,  # One warp's sums need no barriers.
        )  # fmt: skip
        delta_rule.scan_chunks[self._prefill_count, heads.value, triton.cdiv(heads.value_dim, _SCANNED_COLUMNS)](
            *inputs, solved, state.matrices, reads, self._prefills, self._starts, *self._slots,
            **_shape(heads), CONV_WIDTH=heads.conv_width, COLUMNS=_SCANNED_COLUMNS, CHUNK=_CHUNK, PRECISION=precision,
            num_warps=8, num_stages=1,
        )  # fmt: skip
        delta_rule.gated_norm[self._chunk_count, heads.value](
            projected, reads, weights.norm, out, self._chunks, self._starts, weights.eps,
            INPUT_WIDTH=heads.input_width, VALUE_HEADS=heads.value, VALUE_DIM=heads.value_dim,
            PADDED_VALUE_DIM=dot_width(heads.value_dim), CHUNK=_CHUNK,
        )  # fmt: skip


def _arrays(batch: StateBatch) -> tuple[Integers, ...]:
    return batch.query_starts, batch.read_slots, batch.write_slots


def _shape(heads: DeltaHeads) -> dict[str, Any]:
    """The constants that the kernels of the delta rule share."""
    return {
        "INPUT_WIDTH": heads.input_width,
        "KEY_HEADS": heads.key,
        "VALUE_HEADS": heads.value,
        "KEY_DIM": heads.key_dim,
        "VALUE_DIM": heads.value_dim,
        "PADDED_KEY_DIM": dot_width(heads.key_dim),
    }
