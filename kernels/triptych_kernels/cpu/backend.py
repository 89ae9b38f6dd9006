"""The CPU kernels behind the common interface."""

import dataclasses
from collections.abc import Sequence

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels.cpu import attention, kv_store, norms, target
from triptych_kernels.cpu.linear import PackedLinear
from triptych_kernels.cpu.memory import Arena
from triptych_kernels.cpu.simd import LANES
from triptych_kernels.interface import (
    PAGE,
    Activation,
    CannotLoad,
    DenseAttention,
    Heads,
    Integers,
    Kernels,
    KvCache,
    Linear,
    PagedAttention,
    PagedBatch,
    Run,
)


class CpuAttention:
    def __init__(self, batch: PagedBatch, heads: Heads, threads: int) -> None:
        self._batch, self._threads = batch, threads
        self._query_shape = (int(batch.query_starts[-1]), heads.query * heads.dim)
        self._tasks = attention.plan_tasks(batch, heads)

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        queries = np.empty(self._query_shape, np.float32)
        keys, values = cache.keys.numpy(), cache.values.numpy()
        kv_store.store_kv(qkv.numpy(), rotation.numpy(), True, self._batch.slots, queries, keys, values)
        return torch.from_numpy(queries)

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        out, batch = np.empty(self._query_shape, np.float32), self._batch
        attention.attend(
            queries.numpy(), cache.keys.numpy(), cache.values.numpy(), self._tasks,
            batch.query_starts, batch.context_lens, batch.page_table, batch.skips, batch.causal, out, self._threads,
        )  # fmt: skip
        return torch.from_numpy(out)


class CpuDenseAttention:
    """Paged attention on a cache of its own. Each run starts a page, so its result does not depend on the batch."""

    def __init__(self, runs: Sequence[Run], heads: Heads, threads: int) -> None:
        views, slots, page_count = [], [], 0
        for rows, padding in runs:
            pages = np.arange(page_count, page_count + -(-rows // PAGE), dtype=np.int32)
            views += [(rows - padding, range(rows), pages), (padding, range(rows - padding), pages)]
            slots.append(page_count * PAGE + np.arange(rows, dtype=np.int32))
            page_count += len(pages)
        self._slots = np.concatenate(slots)
        self._cache = KvCache(*map(torch.empty, _cache_shapes(page_count, heads)))
        self._paged = CpuAttention(dataclasses.replace(PagedBatch.of_views(views), slots=self._slots), heads, threads)

    def __call__(self, qkv: Tensor, rotation: Tensor | None = None) -> Tensor:
        if rotation is None:
            _store(qkv, self._slots, self._cache)
        queries = qkv if rotation is None else self._paged.rotate_and_store(qkv, rotation, self._cache)
        return self._paged.attend(queries, self._cache)


class CpuKernels(Kernels):
    """Computes in float32. Weights are rounded only if `weight_dtype` is narrower than theirs."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, weight_dtype: torch.dtype | None = None) -> None:
        self._weight_dtype = weight_dtype
        self._arena = Arena()
        self._threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)

    def share_cores(self, sharing: bool) -> None:
        """A step has hundreds of barriers, and on shared cores each waits for a thread that is not running."""
        numba.set_num_threads(max(1, self._threads // 2) if sharing else self._threads)

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        if self._weight_dtype in (torch.bfloat16, torch.float16):
            weight = weight.to(self._weight_dtype)
        elif weight.dtype == torch.float32:
            weight = _narrowest(weight)
        if weight.dtype == torch.float16 and not target.READS_FLOAT16:
            weight = weight.float()
        return PackedLinear(weight, bias, activation, self._arena, self._threads)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = weight.numpy()
        return _normalize(x.numpy(), scale, scale, False, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return _normalize(x.numpy(), weight.numpy(), bias.numpy(), True, eps)

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> Tensor:
        norms.normalize_heads(x.numpy(), weights.numpy(), eps)
        return x

    def new_cache(self, pages: int, heads: Heads) -> KvCache:
        return KvCache(*(self._arena.empty(shape, self.dtype) for shape in _cache_shapes(pages, heads)))

    def store(self, kv: Tensor, slots: Integers, cache: KvCache) -> None:
        _store(kv, slots, cache)

    def plan(self, batch: PagedBatch, heads: Heads) -> PagedAttention:
        return CpuAttention(batch, heads, self._threads)

    def plan_dense(self, runs: Sequence[Run], heads: Heads) -> DenseAttention:
        return CpuDenseAttention(runs, heads, self._threads)


def _narrowest(weight: Tensor) -> Tensor:
    """Many float32 checkpoints, Whisper's among them, hold values that were trained in 16 bits."""
    copies = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((copy for copy in copies if torch.equal(copy.float(), weight)), weight)


def _store(rows: Tensor, slots: Integers, cache: KvCache) -> None:
    """Each row ends with its keys and values."""
    array = rows.numpy()
    kv_store.store_kv(array, array, False, slots, array, cache.keys.numpy(), cache.values.numpy())


def _cache_shapes(pages: int, heads: Heads) -> list[tuple[int, ...]]:
    if heads.dim > attention.MAX_HEAD_DIM:
        raise CannotLoad(f"the CPU kernels take heads of up to {attention.MAX_HEAD_DIM}, not {heads.dim}")
    return [(pages, heads.kv, heads.dim, PAGE), (pages, heads.kv, -(-heads.dim // LANES), PAGE, LANES)]


def _normalize(
    x: NDArray[np.float32], weight: NDArray[np.float32], bias: NDArray[np.float32], center: bool, eps: float
) -> Tensor:
    out = np.empty(x.shape, np.float32)
    norms.normalize(x, weight, bias, center, eps, out)
    return torch.from_numpy(out)
