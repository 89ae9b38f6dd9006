"""A step's attention, planned for the CPU kernels."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cpu import attention, kv_store
from triptych_kernels.cpu.memory import activations
from triptych_kernels.cpu.simd import LANES
from triptych_kernels.interface import CannotLoad, Heads, KvCache, Run
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch


class CpuAttention:
    """A step's `PagedAttention`. `fields` is its record of `attention.PLAN`, valid while this object lives."""

    def __init__(self, batch: PagedBatch, heads: Heads, threads: int, kv_dtype: torch.dtype = torch.float32) -> None:
        self.num_tokens = int(batch.query_starts[-1])
        self._query_shape = (self.num_tokens, heads.query_width)
        self._threads = threads
        self._kv_dtype = kv_dtype
        tasks = attention.plan_tasks(batch, heads)
        arrays = tasks, batch.query_starts, batch.page_table, batch.slots, batch.first_keys, batch.end_keys
        self._arrays = [np.ascontiguousarray(array, np.int32) for array in arrays]
        self.fields = (
            attention.task_function(kv_dtype), kv_store.store_function(kv_dtype),
            *(array.ctypes.data for array in self._arrays), len(tasks),
            batch.page_table.shape[1], heads.query, heads.kv, heads.dim, heads.rotated_dim, heads.interleaved,
            heads.score_scale * math.log2(math.e),
        )  # fmt: skip

    @functools.cached_property
    def _plan(self) -> Any:
        return np.array([self.fields], attention.PLAN)

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        queries = activations(*self._query_shape)
        kv_store.rotate_and_store(self._plan, qkv.numpy(), rotation.numpy(), queries, _record(cache, self._kv_dtype))
        return torch.from_numpy(queries)

    def rotate(self, queries: Tensor, rotation: Tensor) -> Tensor:
        rotated = activations(*self._query_shape)
        kv_store.rotate(self._plan, queries.numpy(), rotation.numpy(), rotated)
        return torch.from_numpy(rotated)

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        out = activations(*self._query_shape)
        attention.attend(self._plan, queries.numpy(), _record(cache, self._kv_dtype), out, self._threads)
        return torch.from_numpy(out)


class CpuDenseAttention:
    """Paged attention on a cache of its own. Each run starts a page, so its result does not depend on the batch."""

    def __init__(self, runs: Sequence[Run], heads: Heads, threads: int) -> None:
        views = []
        slots = []
        page_count = 0
        for tokens, padding in runs:
            pages = np.arange(page_count, page_count + -(-tokens // PAGE), dtype=np.int32)
            views += [(tokens - padding, range(tokens), pages), (padding, range(tokens - padding), pages)]
            slots.append(page_count * PAGE + np.arange(tokens, dtype=np.int32))
            page_count += len(pages)
        self._slots = np.concatenate(slots)
        keys, values = (torch.from_numpy(activations(*shape)) for shape in cache_shapes(page_count, heads))
        self._cache = KvCache(keys, values)
        self._paged = CpuAttention(dataclasses.replace(PagedBatch.of_views(views), slots=self._slots), heads, threads)

    def __call__(self, qkv: Tensor, rotation: Tensor | None = None) -> Tensor:
        if rotation is None:
            store(qkv, self._slots, self._cache)
        queries = qkv if rotation is None else self._paged.rotate_and_store(qkv, rotation, self._cache)
        return self._paged.attend(queries, self._cache)


def store(rows: Tensor, slots: Integers, cache: KvCache) -> None:
    """Writes keys and values to their slots with no rotation. They are the last values of each row."""
    _, kv_heads, dim, _ = cache.keys.shape
    dtype = cache.keys.dtype
    kv_store.store_kv(kv_store.store_function(dtype), rows.numpy(), slots, kv_heads, dim, _record(cache, dtype))


def _record(cache: KvCache, dtype: torch.dtype) -> Any:
    if cache.keys.dtype != dtype:  # The kernels check no bounds.
        raise ValueError(f"attention was planned for a cache of {dtype}, not {cache.keys.dtype}")
    return np.array([attention.cache_fields(cache)], attention.CACHE)


def cache_shapes(pages: int, heads: Heads) -> list[tuple[int, ...]]:
    if heads.dim > attention.MAX_HEAD_DIM:
        raise CannotLoad(f"the CPU kernels take heads of up to {attention.MAX_HEAD_DIM}, not {heads.dim}")
    return [(pages, heads.kv, heads.dim, PAGE), (pages, heads.kv, -(-heads.dim // LANES), PAGE, LANES)]
