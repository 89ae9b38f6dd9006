"""An operation whose tasks are compiled by themselves, so that only a model that has it pays for compiling them.

It runs alone or within the fused loop, which knows it only by its address.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import from_dtype, prange, types
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels.cpu.memory import activations
from triptych_kernels.cpu.simd import FLOAT_POINTER, Pointer, call, ceil_div, floats_at, pointer
from triptych_kernels.cpu.target import helper, kernel, native
from triptych_kernels.cpu.tasks import TOKENS_PER_TASK
from triptych_kernels.cpu.tracer import Native, Traced


class NativeOp:
    """`task` takes (its number, the record, source, second, target, tokens, whether to add to the target)."""

    def __init__(
        self, task: Callable[..., None], record: NDArray[np.void], widths: tuple[int, int], num_tasks: int = 0
    ) -> None:
        """`widths` are the floats for each token in source and target. By default a task is TOKENS_PER_TASK tokens."""
        number = types.int64
        pointers = [FLOAT_POINTER] * 3
        self.function: int = native(task, number, from_dtype(record.dtype), *pointers, number, number).address
        self.record = record
        self.num_tasks = num_tasks
        self._source_width, self._target_width = widths

    def __call__(self, source: Tensor, second: Any = None, add_to: Any = None) -> Tensor:
        """The caller answers for the size of `second`."""
        if isinstance(source, Traced):
            if not isinstance(second, Traced | None) or (add_to is not None and add_to.width != self._target_width):
                raise TypeError("the operation does not fit the placeholders")
            work = Native(self, second, add_to is not None)
            return source.record(work, self._source_width, add_to or self._target_width)
        rows = source.numpy()
        shape = (len(rows), self._target_width)
        out = activations(*shape) if add_to is None else add_to.numpy()
        if rows.shape[1] != self._source_width or out.shape != shape:  # The tasks check no bounds.
            raise ValueError(f"cannot take {rows.shape} through {self._source_width} inputs to {out.shape}")
        other = rows if second is None else second.numpy()
        _run(self.function, self.record.ctypes.data, self.num_tasks, rows, other, out, int(add_to is not None))
        return torch.from_numpy(out) if add_to is None else add_to


@helper
def run_task(
    task: int, function: int, record: int, source: Pointer, second: Pointer, target: Pointer, tokens: int, add: int
) -> None:
    call(function, (task, floats_at(record), source, second, target, tokens, add))


@kernel
def _run(function: int, record: int, num_tasks: int, source: Any, second: Any, target: Any, add: int) -> None:
    tasks = num_tasks or ceil_div(len(source), TOKENS_PER_TASK)
    if tasks == 1:
        run_task(0, function, record, pointer(source), pointer(second), pointer(target), len(source), add)
        return
    for task in prange(tasks):
        run_task(task, function, record, pointer(source), pointer(second), pointer(target), len(source), add)
