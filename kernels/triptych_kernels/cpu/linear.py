"""A packed weight, and the choice of who multiplies it."""

import functools
import time
from collections.abc import Callable

import numba
import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cpu import matmul, packing
from triptych_kernels.cpu.memory import Arena
from triptych_kernels.cpu.simd import LANES
from triptych_kernels.interface import Activation
from triptych_kernels.reference import ACTIVATIONS

LARGE_ROWS = 256
"""From this many rows on, a BLAS library could win back the cost of widening the weight."""

_CARRIERS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16, torch.float32: torch.float32}


class PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation, arena: Arena, threads: int) -> None:
        gated = activation == "swiglu"
        bias = torch.zeros(len(weight)) if bias is None else bias.float()
        self._bias = packing.order_outputs(bias[:, None], gated).flatten().numpy().copy()
        self._inputs, self._outputs = weight.shape[1], len(weight) // 2 if gated else len(weight)
        self._panels = arena.empty((len(self._bias) // matmul.PANEL, 2, self._inputs, LANES), weight.dtype)
        packing.pack(weight, gated, self._panels)
        self._array = self._panels.view(_CARRIERS[weight.dtype]).numpy()
        self._activation, self._code, self._threads = activation, getattr(matmul, activation.upper()), threads

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        if x.shape[0] >= LARGE_ROWS and blas_is_faster(self._panels.dtype):
            return self.with_blas(x, add_to)
        return self.with_panels(x, add_to)

    def with_panels(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        rows = x.numpy()
        shape = (len(rows), self._outputs)
        out = np.empty(shape, np.float32) if add_to is None else add_to.numpy()
        if rows.shape[1] != self._inputs or out.shape != shape:  # The kernel checks no bounds.
            raise ValueError(f"cannot take {rows.shape} through {self._inputs} inputs to {out.shape}")
        matmul.multiply(rows, self._array, self._bias, self._code, out, add_to is not None, self._threads)
        return torch.from_numpy(out) if add_to is None else add_to

    def with_blas(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        y = torch.addmm(torch.from_numpy(self._bias), x, packing.unpack(self._panels))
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
