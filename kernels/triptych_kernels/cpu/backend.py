"""The CPU kernels behind the common interface."""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels.cpu import norms, target
from triptych_kernels.cpu.linear import PackedLinear
from triptych_kernels.cpu.memory import Arena, activations
from triptych_kernels.cpu.paged import CpuAttention, CpuDenseAttention, cache_shapes, store
from triptych_kernels.cpu.stack import CpuStack
from triptych_kernels.interface import (
    Activation,
    DecoderLayer,
    DenseAttention,
    Heads,
    Integers,
    Kernels,
    KvCache,
    Linear,
    PagedAttention,
    PagedBatch,
    Run,
    Stack,
)


class CpuKernels(Kernels):
    """Computes in float32. Weights are rounded only for `int8`, or if `weight_dtype` is narrower than theirs."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self, weight_dtype: torch.dtype | None = None, int8: bool = False, max_threads: int | None = None
    ) -> None:
        self._weight_dtype, self._int8 = weight_dtype, int8
        self._arena = Arena()
        if max_threads and max_threads < torch.get_num_threads():
            torch.set_num_threads(max_threads)
        self.threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)

    def share_cores(self, sharing: bool) -> None:
        """A step has hundreds of barriers, and on shared cores each waits for a thread that is not running."""
        numba.set_num_threads(max(1, self.threads // 2) if sharing else self.threads)

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        if self._int8:
            return PackedLinear(weight, bias, activation, self._arena, self.threads, int8=True)
        if self._weight_dtype in (torch.bfloat16, torch.float16):
            weight = weight.to(self._weight_dtype)
        elif weight.dtype == torch.float32:
            weight = _narrowest(weight)
        if weight.dtype == torch.float16 and not target.READS_FLOAT16:
            weight = weight.float()
        return PackedLinear(weight, bias, activation, self._arena, self.threads)

    def stack(self, layers: Sequence[DecoderLayer], eps: float) -> Stack:
        return CpuStack(layers, eps, super().stack(layers, eps))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = weight.numpy()
        return _normalize(x.numpy(), scale, scale, False, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return _normalize(x.numpy(), weight.numpy(), bias.numpy(), True, eps)

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> Tensor:
        norms.normalize_heads(x.numpy(), weights.numpy(), eps)
        return x

    def new_cache(self, pages: int, heads: Heads) -> KvCache:
        return KvCache(*(self._arena.empty(shape, self.dtype) for shape in cache_shapes(pages, heads)))

    def store(self, kv: Tensor, slots: Integers, cache: KvCache) -> None:
        store(kv, slots, cache)

    def plan(self, batch: PagedBatch, heads: Heads) -> PagedAttention:
        return CpuAttention(batch, heads, self.threads)

    def plan_dense(self, runs: Sequence[Run], heads: Heads) -> DenseAttention:
        return CpuDenseAttention(runs, heads, self.threads)


def _narrowest(weight: Tensor) -> Tensor:
    """Many float32 checkpoints, Whisper's among them, hold values that were trained in 16 bits."""
    copies = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((copy for copy in copies if torch.equal(copy.float(), weight)), weight)


def _normalize(
    x: NDArray[np.float32], weight: NDArray[np.float32], bias: NDArray[np.float32], center: bool, eps: float
) -> Tensor:
    out = activations(*x.shape)
    norms.normalize(x, weight, bias, center, eps, out)
    return torch.from_numpy(out)
