"""A linear layer's packed weight, and the choice between our matmul and torch's."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from triptych_kernels.cpu import matmul, packing
from triptych_kernels.cpu.code_strips import CodeStrips
from triptych_kernels.cpu.dot_matmul import dot_task_function
from triptych_kernels.cpu.dot_strips import pack_rounded, unpack_bfloat16
from triptych_kernels.cpu.dots import Dot
from triptych_kernels.cpu.memory import Arena, activations
from triptych_kernels.cpu.tracer import Matmul, Traced
from triptych_kernels.interface import GATED, Activation
from triptych_kernels.packed_weight import PackedWeight
from triptych_kernels.quantized_weight import QuantizedWeight
from triptych_kernels.reference import ACTIVATIONS

LARGE_ROWS = 256
"""From this many rows on, a BLAS library could win back the cost of widening the weight."""
_TRIAL_INPUTS = 768


class PackedLinear:
    """A `Linear` whose weight lies in strips. Its outputs are padded and ordered as `packing.order_outputs` says."""

    def __init__(
        self,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None,
        activation: Activation,
        arena: Arena,
        threads: int,
        blas: bool = False,
        dot: Dot | None = None,
    ) -> None:
        """With a `dot`, the weight and the inputs are rounded for that instruction.

        With `blas`, inputs of LARGE_ROWS or more go to torch. That takes a float weight, and no `dot` of integers.
        """
        self._activation = activation
        self._threads = threads
        self._blas = blas
        self._dot = dot
        self._gated = activation in GATED
        self._term_width, self._inputs = weight.shape
        self._outputs = self._term_width // 2 if self._gated else self._term_width
        bias = torch.zeros(self._term_width) if bias is None else bias.float()
        self._bias = packing.order_outputs(bias[:, None], self._gated).flatten().clone()
        if dot:
            self._strips = pack_rounded(weight, dot, self._gated, arena)
            self.matmul = self._describe(dot_task_function(dot))
        elif isinstance(weight, QuantizedWeight):
            self._codes = CodeStrips(PackedWeight.of(weight), self._gated, arena)
            self._strips = self._codes.strips
            self.matmul = self._describe(self._codes.task_function, self._codes.groups.ctypes.data)
        else:
            self._strips = packing.pack(packing.order_outputs(weight, self._gated), arena)
            self.matmul = self._describe(matmul.task_function(matmul.float_task, packing.CARRIERS[weight.dtype]))

    def __call__(self, x: Tensor, add_to: Tensor | None = None, adapter_term: Tensor | None = None) -> Tensor:
        if isinstance(x, Traced):
            return self._record(x, add_to, adapter_term)
        multiply = self.with_blas if self.prefers_blas(len(x)) else self.with_panels
        return multiply(x, add_to, adapter_term)

    def prefers_blas(self, rows: int) -> bool:
        return self._blas and rows >= LARGE_ROWS

    def with_panels(self, x: Tensor, add_to: Tensor | None = None, term: Tensor | None = None) -> Tensor:
        rows = x.numpy()
        shape = (len(rows), self._outputs)
        out = activations(*shape) if add_to is None else add_to.numpy()
        if rows.shape[1] != self._inputs or out.shape != shape:  # The kernel checks no bounds.
            raise ValueError(f"cannot take {rows.shape} through {self._inputs} inputs to {out.shape}")
        described = self.matmul if term is None else self._with_term(len(rows), term)
        matmul.multiply(described, rows, out, int(add_to is not None), self._threads)
        return torch.from_numpy(out) if add_to is None else add_to

    def with_blas(self, x: Tensor, add_to: Tensor | None = None, term: Tensor | None = None) -> Tensor:
        if self._dot:  # torch gives this to oneDNN, which uses AMX where there is one.
            sums = functional.linear(x.bfloat16(), unpack_bfloat16(self._strips, self._inputs)) + self._bias
        else:
            sums = torch.addmm(self._bias, x, packing.unpack(self._strips))
        return self._activate(sums if term is None else sums.add_(packing.order_outputs(term.T, self._gated).T), add_to)

    def _record(self, x: Traced, add_to: Any, term: Any) -> Tensor:
        if add_to is not None and add_to.width != self._outputs:
            raise TypeError("the residual does not fit the outputs")
        if term is not None and term.width != self._term_width:
            raise TypeError("the adapter term does not fit the weight")
        return x.record(Matmul(self, add_to is not None, term), self._inputs, add_to or self._outputs)

    def _describe(self, task_function: int, groups: int = 0) -> NDArray[np.void]:
        """The weight as kernels see it."""
        addresses = task_function, self._strips.data_ptr(), groups, self._bias.data_ptr()
        sizes = self._inputs, self._outputs, len(self._bias) // matmul.PANEL, self._strips.stride(0)
        return np.array([(*addresses, *sizes, getattr(matmul, self._activation.upper()), 0)], matmul.MATMUL)

    def _with_term(self, rows: int, term: Tensor) -> NDArray[np.void]:
        if term.shape != (rows, self._term_width) or term.dtype != torch.float32 or not term.is_contiguous():
            raise ValueError(f"the adapter term must be contiguous float32 of {(rows, self._term_width)}")
        described = self.matmul.copy()
        described["term"] = term.data_ptr()
        return described

    def _activate(self, sums: Tensor, add_to: Tensor | None) -> Tensor:
        """Finishes, in torch, sums that are still in the packed order."""
        by_panel = ACTIVATIONS[self._activation](sums.unflatten(1, (-1, matmul.PANEL)))
        y = by_panel.flatten(1)[:, : self._outputs]
        return y.contiguous() if add_to is None else add_to.add_(y)


@functools.cache
def blas_is_faster(dtype: torch.dtype, dot: Dot | None = None) -> bool:
    """BLAS must win clearly, since its sums depend on the batch and the panels' do not.

    torch has no matmul of integers with a scale for each group.
    """
    if dot and dot.rounding == "int8":
        return False
    layer = trial_layer(dtype, dot)
    panels_s, blas_s = race(layer.with_panels, layer.with_blas)
    return blas_s < 0.85 * panels_s


def trial_layer(dtype: torch.dtype, dot: Dot | None = None, blas: bool = False) -> PackedLinear:
    """A layer for `race`."""
    return PackedLinear(torch.ones(1024, _TRIAL_INPUTS, dtype=dtype), None, "none", Arena(), 1, blas, dot)


def race(*multiplies: Callable[[Tensor], Tensor]) -> list[float]:
    """Each one's seconds for a large matmul, in one thread's CPU time, which other load hardly moves."""
    x = torch.ones(LARGE_ROWS, _TRIAL_INPUTS)

    def seconds(multiply: Callable[[Tensor], Tensor]) -> float:
        started = time.thread_time()
        multiply(x)
        return time.thread_time() - started

    torch_threads = torch.get_num_threads()
    numba_threads = numba.get_num_threads()
    torch.set_num_threads(1)
    numba.set_num_threads(1)
    try:
        return np.min([[seconds(multiply) for multiply in multiplies] for _ in range(5)], 0).tolist()
    finally:
        numba.set_num_threads(numba_threads)
        torch.set_num_threads(torch_threads)
