"""A linear layer's packed weight, and the choice between our matmul and torch's BLAS."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels.cpu import matmul, packing
from triptych_kernels.cpu.code_strips import CodeStrips
from triptych_kernels.cpu.memory import Arena, activations
from triptych_kernels.cpu.tracer import Matmul, Traced
from triptych_kernels.interface import GATED, Activation
from triptych_kernels.packed_weight import PackedWeight
from triptych_kernels.reference import ACTIVATIONS

LARGE_ROWS = 256
"""From this many rows on, a BLAS library could win back the cost of widening the weight."""


class PackedLinear:
    """A `Linear` whose weight lies in strips. Its outputs are padded and ordered as `packing.order_outputs` says."""

    def __init__(
        self,
        weight: Tensor | PackedWeight,
        bias: Tensor | None,
        activation: Activation,
        arena: Arena,
        threads: int,
        blas: bool = False,
    ) -> None:
        """With `blas`, inputs of LARGE_ROWS or more go to torch. That takes a float weight."""
        self._activation = activation
        self._threads = threads
        self._blas = blas
        self._gated = activation in GATED
        self._term_width, self._inputs = weight.shape
        self._outputs = self._term_width // 2 if self._gated else self._term_width
        bias = torch.zeros(self._term_width) if bias is None else bias.float()
        self._bias = packing.order_outputs(bias[:, None], self._gated).flatten().clone()
        if isinstance(weight, PackedWeight):
            self._codes = CodeStrips(weight, self._gated, arena)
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
def blas_is_faster(dtype: torch.dtype) -> bool:
    """Races the two on one large matmul. It counts one thread's CPU time, which other load hardly moves.

    BLAS must win clearly, since its sums depend on the batch and the panels' do not.
    """
    layer = PackedLinear(torch.ones(1024, 768, dtype=dtype), None, "none", Arena(), threads=1)
    x = torch.ones(LARGE_ROWS, 768)

    def seconds(multiply: Callable[[Tensor], Tensor]) -> float:
        started = time.thread_time()
        multiply(x)
        return time.thread_time() - started

    torch_threads = torch.get_num_threads()
    numba_threads = numba.get_num_threads()
    torch.set_num_threads(1)
    numba.set_num_threads(1)
    try:
        panels_s, blas_s = np.min([(seconds(layer.with_panels), seconds(layer.with_blas)) for _ in range(5)], 0)
    finally:
        numba.set_num_threads(numba_threads)
        torch.set_num_threads(torch_threads)
    return bool(blas_s < 0.85 * panels_s)
