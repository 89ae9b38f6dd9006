"""Joins consecutive layers into one call of the fused loop, where their traces allow it."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from triptych_kernels.cpu import attention, fused_loop, matmul
from triptych_kernels.cpu.linear import LARGE_ROWS
from triptych_kernels.cpu.memory import activations
from triptych_kernels.cpu.tracer import Attend, Matmul, Norm, Op, Trace, Traced, trace
from triptych_kernels.interface import AttentionBatch, AttentionKind, KvCache, Layer, LayerSequence


def fuse(layers: Sequence[Layer], hidden_size: int, threads: int) -> LayerSequence:
    """A layer that cannot be fused stays as it is, between the runs of those that can."""
    traces = [(layer, trace(layer, hidden_size)) for layer in layers]
    result: list[Layer] = []
    for is_traced, group in itertools.groupby(traces, lambda pair: bool(pair[1])):
        run: list[Any] = list(group)
        plain = LayerSequence([layer for layer, _ in run])
        result += [FusedLayers(plain, [each for _, each in run], threads)] if is_traced else plain.layers
    return LayerSequence(result)


class FusedLayers:
    """Layers as the tables of the fused loop. It gives the same bits as `plain`, the layers themselves."""

    def __init__(self, plain: Layer, traces: Sequence[Trace], threads: int) -> None:
        self._plain = plain
        self._traces = traces  # They keep alive the weights whose addresses are in the tables.
        self._threads = threads
        tables = _Tables()
        for each in traces:
            tables.add(each)
        self._ops = np.array(tables.ops, fused_loop.OP)
        self._norms = np.array(tables.norms, fused_loop.NORM_ENTRY)
        self._matmuls = np.array([linear.matmul[0] for linear in tables.linears], matmul.MATMUL)
        self._uses_blas = any(linear.prefers_blas(LARGE_ROWS) for linear in tables.linears)
        self._kinds = list(tables.kinds)
        self._cache_keys = list(tables.cache_keys)
        self._num_buffers = int(self._ops["target"].max()) + 1
        self._buffer_width = max(op.target.width for each in traces for op in each.ops)
        self._hidden_size = traces[0].hidden.width
        self._kv_caches: Mapping[Any, KvCache] | None = None

    def __call__(self, hidden: Tensor, rotation: Tensor, batch: AttentionBatch) -> None:
        tokens = len(hidden)
        if self._uses_blas and tokens >= LARGE_ROWS:
            self._plain(hidden, rotation, batch)
            return
        plans: list[Any] = [batch.plans[kind] for kind in self._kinds]
        # The loop checks no bounds.
        if hidden.shape[1] != self._hidden_size or any(plan.num_tokens != tokens for plan in plans):
            raise ValueError(f"the layers or the batch do not fit activations of {hidden.shape}")
        buffers = activations(self._num_buffers, tokens * self._buffer_width)
        fused_loop.run(
            self._ops, self._norms, self._matmuls,
            np.array([plan.fields for plan in plans], attention.PLAN), self._cache_addresses(batch.kv_caches),
            hidden.numpy(), rotation.numpy(), buffers, self._threads,
        )  # fmt: skip

    def _cache_addresses(self, kv_caches: Mapping[Any, KvCache]) -> Any:
        """Every step of a running service has the same caches, so they are looked up once."""
        if kv_caches is not self._kv_caches:
            caches = [kv_caches[key] for key in self._cache_keys]
            addresses = [(cache.keys.data_ptr(), cache.values.data_ptr()) for cache in caches]
            self._addresses = np.array(addresses, np.int64).reshape(-1, 2)
            self._kv_caches = kv_caches
        return self._addresses


class _Tables:
    """The entries of the fused loop's tables, while they are collected."""

    def __init__(self) -> None:
        self.ops: list[tuple[int, ...]] = []
        self.norms: list[tuple[float, ...]] = []
        self.linears: list[Any] = []
        self.kinds: dict[AttentionKind, int] = {}  # Each with its place in the table.
        self.cache_keys: dict[Hashable, int] = {}

    def add(self, layer: Trace) -> None:
        buffers = _assign_buffers(layer)
        for op in layer.ops:
            code, entry, adds, cache = self._add_work(op)
            self.ops.append((code, buffers[op.source], buffers[op.target], entry, adds, cache))

    def _add_work(self, op: Op) -> tuple[int, int, bool, int]:
        work = op.work
        if isinstance(work, Matmul):
            self.linears.append(work.linear)
            return fused_loop.MATMUL, len(self.linears) - 1, work.adds, 0
        if isinstance(work, Norm):
            size = work.weight.shape[-1]
            bias = 0 if work.bias is None else work.bias.data_ptr()
            self.norms.append(
                (work.weight.data_ptr(), bias, op.source.width, work.weight.numel() // size, size, work.eps)
            )
            return fused_loop.NORM, len(self.norms) - 1, False, 0
        code = fused_loop.ATTEND if isinstance(work, Attend) else fused_loop.ROTATE_AND_STORE
        plan = self.kinds.setdefault(work.kind, len(self.kinds))
        return code, plan, False, self.cache_keys.setdefault(work.cache_key, len(self.cache_keys))


def _assign_buffers(layer: Trace) -> dict[Traced, int]:
    """Gives each result the first buffer whose content is no longer needed, so that few stay in the CPU's cache."""
    last_use = {value: index for index, op in enumerate(layer.ops) for value in (op.source, op.target)}
    buffers = {layer.hidden: fused_loop.HIDDEN}
    for index, op in enumerate(layer.ops):
        if op.target not in buffers:
            in_use = {buffer for value, buffer in buffers.items() if last_use[value] >= index}
            buffers[op.target] = next(buffer for buffer in itertools.count() if buffer not in in_use)
    return buffers
