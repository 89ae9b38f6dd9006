"""A run of decoder layers in one native call. Between calls the memory would idle, and a decode is bound by it.

The tasks of all stages are numbered in one sequence. A thread takes the next number, waits until every task of the
earlier stages is done, and runs it. So there is no barrier, and a thread that is late to start holds up nobody.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numba import prange
from torch import Tensor

from triptych_kernels.cpu import attention, kv_store, matmul, norms
from triptych_kernels.cpu.linear import PackedLinear
from triptych_kernels.cpu.memory import activations
from triptych_kernels.cpu.paged import CpuAttention
from triptych_kernels.cpu.simd import Pointer, at, ceil_div, floats_at, pointer
from triptych_kernels.cpu.target import helper, kernel
from triptych_kernels.cpu.tasks import count, wait_for
from triptych_kernels.interface import DecoderLayer, KvCache, PagedAttention, Stack

_NORM, _QKV, _STORE, _ATTEND, _OUT, _MLP_NORM, _GATED, _DOWN, _STAGES = range(9)
_TASK_TOKENS = 8
_DONE = 16  # Where the second counter is, on a cache line of its own.


class CpuStack:
    def __init__(self, layers: Sequence[DecoderLayer], eps: float, plain: Stack) -> None:
        self._layers, self._eps, self._plain = layers, eps, plain
        linears = cast(list[tuple[PackedLinear, ...]], [(a.qkv, a.out, a.gated, a.down) for a in layers])
        self._products = np.stack([np.concatenate([linear.product for linear in row]) for row in linears])
        self._norms = np.array([[_address(n) for n in (a.norm, a.mlp_norm, a.head_norms)] for a in layers])
        self._first = linears[0][0]
        self._of_one_type = len({linear.element.dtype for row in linears for linear in row}) == 1
        self._widest = int(self._products["outputs"].max())
        self._caches: Sequence[KvCache] = ()

    def __call__(
        self, x: Tensor, rotation: Tensor, planned: PagedAttention, caches: Sequence[KvCache], layers: range
    ) -> None:
        if not self._of_one_type or self._first.prefers_blas(len(x)):
            self._plain(x, rotation, planned, caches, layers)
            return
        assert isinstance(planned, CpuAttention)
        if caches is not self._caches:
            self._caches, self._homes = caches, np.array([[_address(c.keys), _address(c.values)] for c in caches])
        batch, heads, part = planned.batch, planned.heads, slice(layers.start, layers.stop)
        narrow = activations(2, len(x) * max(x.shape[1], heads.query * heads.dim))
        _run(
            self._products[part], self._first.element, self._norms[part], self._homes[part], self._eps,
            x.numpy(), rotation.numpy(), narrow, activations(len(x) * self._widest),
            heads.query, heads.kv, batch.slots, planned.tasks, batch.query_starts, batch.context_lens,
            batch.page_table, batch.skips, planned.threads,
        )  # fmt: skip


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@helper
def _work(
    counters: Pointer, products: Any, element: Any, norm_weights: Any, homes: Any, eps: float,
    x: Any, rotation: Any, narrow: Any, wide: Pointer, heads: int, kv_heads: int,
    slots: Any, tasks: Any, query_starts: Any, context_lens: Any, page_table: Any, skips: Any, threads: int,
) -> None:  # fmt: skip
    """One thread's loop. `normed` also takes the attention's result, and `wide` the products that are not added."""
    (tokens, width), dim = x.shape, rotation.shape[1]
    normed, queries = pointer(narrow), at(pointer(narrow), narrow.shape[1])
    number, first = count(counters), 0
    for turn in range(len(products) * _STAGES):
        layer, stage = turn // _STAGES, turn % _STAGES
        product = products[layer, (stage >= _OUT) + (stage >= _GATED) + (stage >= _DOWN)]
        keys, values = floats_at(homes[layer, 0]), floats_at(homes[layer, 1])
        by_token = stage in (_NORM, _STORE, _MLP_NORM)
        if by_token:
            end = first + ceil_div(tokens, _TASK_TOKENS)
        else:
            end = first + (len(tasks) * kv_heads if stage == _ATTEND else matmul.task_count(product, tokens, threads))
        while number < end:
            task = number - first
            wait_for(at(counters, _DONE), first)
            if by_token:
                for t in range(task * _TASK_TOKENS, min(tokens, (task + 1) * _TASK_TOKENS)):
                    if stage != _STORE:
                        weight = floats_at(norm_weights[layer, int(stage == _MLP_NORM)])
                        norms.rms_row(at(pointer(x), t * width), width, weight, eps, at(normed, t * width))
                        continue
                    qkv = at(wide, t * (heads + 2 * kv_heads) * dim)
                    for head in range(heads + kv_heads if norm_weights[layer, 2] else 0):
                        weight = at(floats_at(norm_weights[layer, 2]), head * dim)
                        norms.rms_row(at(qkv, head * dim), dim, weight, eps, at(qkv, head * dim))
                    kv_store.store_token(
                        qkv, at(pointer(rotation), t * dim), True, slots[t], heads, kv_heads, dim,
                        at(queries, t * heads * dim), keys, values,
                    )  # fmt: skip
            elif stage == _ATTEND:
                attention.run_task(
                    task, queries, heads * dim, normed, keys, values, heads, kv_heads, dim,
                    tasks, query_starts, context_lens, page_table, skips, True,
                )  # fmt: skip
            else:
                add = stage in (_OUT, _DOWN)
                source, target = wide if stage == _DOWN else normed, pointer(x) if add else wide
                matmul.run_task(task, product, pointer(element), source, tokens, target, add, threads)
            count(at(counters, _DONE))
            number = count(counters)
        first = end


@kernel
def _run(
    products: Any, element: Any, norm_weights: Any, homes: Any, eps: float,
    x: Any, rotation: Any, narrow: Any, wide: Any, heads: int, kv_heads: int,
    slots: Any, tasks: Any, query_starts: Any, context_lens: Any, page_table: Any, skips: Any, threads: int,
) -> None:  # fmt: skip
    counters = np.empty(_DONE + 1, np.int64)
    counters[0] = counters[_DONE] = 0
    for _ in prange(threads):
        _work(
            pointer(counters), products, element, norm_weights, homes, eps, x, rotation, narrow, pointer(wide),
            heads, kv_heads, slots, tasks, query_starts, context_lens, page_table, skips, threads,
        )  # fmt: skip
