"""A step's attention, planned for the CPU kernels."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cpu import attention, kv_store
from triptych_kernels.cpu.memory import activations
from triptych_kernels.cpu.simd import LANES
from triptych_kernels.interface import PAGE, CannotLoad, Heads, Integers, KvCache, PagedBatch, Run


class CpuAttention:
    def __init__(self, batch: PagedBatch, heads: Heads, threads: int) -> None:
        self.batch, self.heads, self.threads = batch, heads, threads
        self._query_shape = (int(batch.query_starts[-1]), heads.query * heads.dim)
        self.tasks = attention.plan_tasks(batch, heads)

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        queries = activations(*self._query_shape)
        keys, values = cache.keys.numpy(), cache.values.numpy()
        kv_store.store_kv(qkv.numpy(), rotation.numpy(), True, self.batch.slots, queries, keys, values)
        return torch.from_numpy(queries)

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        out, batch = activations(*self._query_shape), self.batch
        attention.attend(
            queries.numpy(), cache.keys.numpy(), cache.values.numpy(), self.tasks,
            batch.query_starts, batch.context_lens, batch.page_table, batch.skips, batch.causal, out, self.threads,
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
        self._cache = KvCache(*(torch.from_numpy(activations(*shape)) for shape in cache_shapes(page_count, heads)))
        self._paged = CpuAttention(dataclasses.replace(PagedBatch.of_views(views), slots=self._slots), heads, threads)

    def __call__(self, qkv: Tensor, rotation: Tensor | None = None) -> Tensor:
        if rotation is None:
            store(qkv, self._slots, self._cache)
        queries = qkv if rotation is None else self._paged.rotate_and_store(qkv, rotation, self._cache)
        return self._paged.attend(queries, self._cache)


def store(rows: Tensor, slots: Integers, cache: KvCache) -> None:
    """Each row ends with its keys and values."""
    array = rows.numpy()
    kv_store.store_kv(array, array, False, slots, array, cache.keys.numpy(), cache.values.numpy())


def cache_shapes(pages: int, heads: Heads) -> list[tuple[int, ...]]:
    if heads.dim > attention.MAX_HEAD_DIM:
        raise CannotLoad(f"the CPU kernels take heads of up to {attention.MAX_HEAD_DIM}, not {heads.dim}")
    return [(pages, heads.kv, heads.dim, PAGE), (pages, heads.kv, -(-heads.dim // LANES), PAGE, LANES)]
