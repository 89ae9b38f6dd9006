"""A packed weight, and the choice of who multiplies it."""

import functools
import time
from collections.abc import Callable

import numba
import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cpu import matmul, packing
from triptych_kernels.cpu.memory import Arena, activations
from triptych_kernels.interface import Activation
from triptych_kernels.reference import ACTIVATIONS

LARGE_ROWS = 256
"""From this many rows on, a BLAS library could win back the cost of widening the weight."""

_CARRIERS = {torch.bfloat16: np.int16, torch.float16: np.uint16, torch.float32: np.float32, torch.int8: np.int8}


class PackedLinear:
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation,
        arena: Arena,
        threads: int,
        int8: bool = False,
    ) -> None:
        gated = activation == "swiglu"
        bias = torch.zeros(len(weight)) if bias is None else bias.float()
        self._bias = packing.order_outputs(bias[:, None], gated).flatten().clone()
        self._inputs, self._outputs = weight.shape[1], len(weight) // 2 if gated else len(weight)
        self._strips = (packing.pack_quantized if int8 else packing.pack)(packing.order_outputs(weight, gated), arena)
        self._activation, self._threads = activation, threads
        sizes = self._inputs, self._outputs, len(self._bias) // matmul.PANEL, self._strips.stride(0)
        fields = self._strips.data_ptr(), self._bias.data_ptr(), *sizes, getattr(matmul, activation.upper())
        self.product, self.element = np.array([fields], matmul.PRODUCT), np.empty(0, _CARRIERS[self._strips.dtype])

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        return self.with_blas(x, add_to) if self.prefers_blas(len(x)) else self.with_panels(x, add_to)

    def prefers_blas(self, rows: int) -> bool:
        return rows >= LARGE_ROWS and self._strips.dtype != torch.int8 and blas_is_faster(self._strips.dtype)

    def with_panels(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        rows = x.numpy()
        shape = (len(rows), self._outputs)
        out = activations(*shape) if add_to is None else add_to.numpy()
        if rows.shape[1] != self._inputs or out.shape != shape:  # The kernel checks no bounds.
            raise ValueError(f"cannot take {rows.shape} through {self._inputs} inputs to {out.shape}")
        matmul.multiply(self.product, self.element, rows, out, add_to is not None, self._threads)
        return torch.from_numpy(out) if add_to is None else add_to

    def with_blas(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        y = torch.addmm(self._bias, x, packing.unpack(self._strips))
        by_panel = ACTIVATIONS[self._activation](y.unflatten(1, (-1, matmul.PANEL)))
        y = by_panel.flatten(1)[:, : self._outputs]
        return y.contiguous() if add_to is None else add_to.add_(y)


@functools.cache
def blas_is_faster(dtype: torch.dtype) -> bool:
    """Races the two on one large product. It counts one thread's CPU time, which other load hardly moves.

    BLAS must win clearly, since its sums depend on the batch and the panels' do not.
    """
    layer = PackedLinear(torch.ones(1024, 768, dtype=dtype), None, "none", Arena(), threads=1)
    x = torch.ones(LARGE_ROWS, 768)

    def seconds(product: Callable[[Tensor], Tensor]) -> float:
        started = time.thread_time()
        product(x)
        return time.thread_time() - started

    threads, numba_threads = torch.get_num_threads(), numba.get_num_threads()
    torch.set_num_threads(1)
    numba.set_num_threads(1)
    try:
        panels_s, blas_s = np.min([(seconds(layer.with_panels), seconds(layer.with_blas)) for _ in range(5)], 0)
    finally:
        numba.set_num_threads(numba_threads)
        torch.set_num_threads(threads)
    return bool(blas_s < 0.85 * panels_s)
