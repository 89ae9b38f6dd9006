"""Joins consecutive layers into one call of the fused loop, where their traces allow it."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from triptych_kernels.cpu import attention, delta_rule, fused_loop, low_rank, matmul
from triptych_kernels.cpu.linear import LARGE_ROWS
from triptych_kernels.cpu.memory import activations
from triptych_kernels.cpu.recurrent import weight_fields
from triptych_kernels.cpu.tracer import Attend, Gate, LowRank, Matmul, Norm, Op, Recur, Trace, Traced, trace
from triptych_kernels.interface import AttentionBatch, AttentionKind, KvCache, Layer, LayerSequence


def fuse(layers: Sequence[Layer], hidden_size: int, threads: int) -> LayerSequence:
    """A layer that cannot be fused stays as it is, between the runs of those that can."""
    traced = [(layer, trace(layer, hidden_size, False), trace(layer, hidden_size, True)) for layer in layers]
    result: list[Layer] = []
    for is_traced, group in itertools.groupby(traced, lambda each: None not in each):
        run, base, adapted = zip(*group, strict=True)
        result += [FusedLayers(LayerSequence(run), base, adapted, threads)] if is_traced else run
    return LayerSequence(result)


class FusedLayers:
    """Layers as programs of the fused loop. It gives the same bits as `plain`, the layers themselves."""

    def __init__(self, plain: Layer, base: Sequence[Trace], adapted: Sequence[Trace], threads: int) -> None:
        """The traces are those for batches without adapters, and with them."""
        self._plain = plain
        self._base = _Program(base, threads)
        self._adapted = _Program(adapted, threads)

    def __call__(self, hidden: Tensor, rotation: Tensor, batch: AttentionBatch) -> None:
        if self._base.uses_blas and len(hidden) >= LARGE_ROWS:
            self._plain(hidden, rotation, batch)
        elif batch.adapters is None:
            self._base(hidden, rotation, batch)
        else:
            self._adapted(hidden, rotation, batch)


class _Program:
    """Traces as the tables of the fused loop."""

    def __init__(self, traces: Sequence[Trace], threads: int) -> None:
        self._traces = traces  # They keep alive the weights whose addresses are in the tables.
        self._threads = threads
        tables = _Tables()
        for each in traces:
            tables.add(each)
        self._ops = np.array(tables.ops, fused_loop.OP)
        self._norms = np.array(tables.norms, fused_loop.NORM_ENTRY)
        self._matmuls = np.array([linear.matmul[0] for linear in tables.linears], matmul.MATMUL)
        self._factors = np.stack(tables.factors) if tables.factors else low_rank.NO_FACTORS
        self._adapted_matmuls = np.array(list(tables.term_buffers), np.int64)
        self._term_buffers = np.array(list(tables.term_buffers.values()), np.int64)
        self.uses_blas = any(linear.prefers_blas(LARGE_ROWS) for linear in tables.linears)
        self._kinds = list(tables.kinds)
        self._recurrent_kinds = list(tables.recurrent_kinds)
        self._delta_weights = np.array(tables.delta_weights, delta_rule.WEIGHTS)
        self._cache_keys = list(tables.cache_keys)
        self._num_buffers = int(self._ops["target"].max()) + 1
        self._buffer_width = max(op.target.width for each in traces for op in each.ops)
        self._hidden_size = traces[0].hidden.width
        self._kv_caches: Mapping[Any, KvCache] | None = None

    def __call__(self, hidden: Tensor, rotation: Tensor, batch: AttentionBatch) -> None:
        tokens = len(hidden)
        plans: list[Any] = [batch.plans[kind] for kind in self._kinds]
        recurrences: list[Any] = [batch.plans[kind] for kind in self._recurrent_kinds]
        adapters: Any = batch.adapters
        planned_tokens = {plan.num_tokens for plan in (*plans, *recurrences, adapters) if plan}
        if hidden.shape[1] != self._hidden_size or planned_tokens - {tokens}:  # The loop checks no bounds.
            raise ValueError(f"the layers or the batch do not fit activations of {hidden.shape}")
        buffers = activations(self._num_buffers, tokens * self._buffer_width)
        if adapters:
            self._matmuls["term"][self._adapted_matmuls] = buffers.ctypes.data + self._term_buffers * buffers.strides[0]
        fused_loop.run(
            self._ops, self._norms, self._matmuls, self._factors, adapters.groups if adapters else low_rank.NO_GROUPS,
            np.array([plan.fields for plan in plans], attention.PLAN), self._cache_addresses(batch.kv_caches),
            np.array([plan.fields for plan in recurrences], delta_rule.PLAN), self._delta_weights,
            hidden.numpy(), rotation.numpy(), buffers, self._threads,
        )  # fmt: skip

    def _cache_addresses(self, kv_caches: Mapping[Any, KvCache]) -> Any:
        """Every step of a running service has the same caches, so they are looked up once."""
        if kv_caches is not self._kv_caches:
            caches = [kv_caches[key] for key in self._cache_keys]
            addresses = [tensor.data_ptr() for cache in caches for tensor in vars(cache).values()]
            self._addresses = np.array(addresses, np.int64).reshape(-1, 2)
            self._kv_caches = kv_caches
        return self._addresses


class _Tables:
    """The entries of the fused loop's tables, while they are collected."""

    def __init__(self) -> None:
        self.ops: list[tuple[int, ...]] = []
        self.norms: list[tuple[float, ...]] = []
        self.linears: list[Any] = []
        self.term_buffers: dict[int, int] = {}  # Of those matmuls that have an adapter term.
        self.factors: list[Any] = []  # Each adapted module's, for all adapters.
        self.kinds: dict[AttentionKind, int] = {}  # Each with its place in the table.
        self.recurrent_kinds: dict[Hashable, int] = {}
        self.delta_weights: list[tuple[float, ...]] = []
        self.cache_keys: dict[Hashable, int] = {}

    def add(self, layer: Trace) -> None:
        buffers = _assign_buffers(layer)
        for op in layer.ops:
            if isinstance(op.work, Matmul) and op.term:
                self.term_buffers[len(self.linears)] = buffers[op.term]
            fields = {"source": buffers[op.source], "target": buffers[op.target]} | self._add_work(op, buffers)
            self.ops.append(tuple(fields.get(name, 0) for name in fused_loop.OP.names or ()))

    def _add_work(self, op: Op, buffers: Mapping[Traced, int]) -> dict[str, int]:
        """Gives the operation's fields that say what its work is."""
        work = op.work
        if isinstance(work, Matmul):
            self.linears.append(work.linear)
            return {"code": fused_loop.MATMUL, "entry": len(self.linears) - 1, "adds": work.adds}
        if isinstance(work, LowRank):
            modules = len(work.term.table)
            self.factors.extend(work.term.table)
            return {"code": fused_loop.LOW_RANK, "entry": len(self.factors) - modules, "modules": modules}
        if isinstance(work, Norm):
            size = work.weight.shape[-1]
            bias = 0 if work.bias is None else work.bias.data_ptr()
            self.norms.append(
                (work.weight.data_ptr(), bias, op.source.width, work.weight.numel() // size, size, work.eps)
            )
            return {"code": fused_loop.NORM, "entry": len(self.norms) - 1}
        if isinstance(work, Gate):
            widths = {"width": op.target.width, "gates_width": work.gates.width}
            return {"code": fused_loop.GATE, "gates": buffers[work.gates]} | widths
        cache = self.cache_keys.setdefault(work.cache_key, len(self.cache_keys))
        if isinstance(work, Recur):
            self.delta_weights.append(weight_fields(work.weights))
            entry = self.recurrent_kinds.setdefault(work.kind, len(self.recurrent_kinds))
            return {"code": fused_loop.RECUR, "entry": entry, "cache": cache, "weights": len(self.delta_weights) - 1}
        return {
            "code": fused_loop.ATTEND if isinstance(work, Attend) else fused_loop.ROTATE_AND_STORE,
            "entry": self.kinds.setdefault(work.kind, len(self.kinds)),
            "cache": cache,
        }


def _assign_buffers(layer: Trace) -> dict[Traced, int]:
    """Gives each result the first buffer whose content is no longer needed, so that few stay in the CPU's cache."""
    last_use = {value: index for index, op in enumerate(layer.ops) for value in (op.source, op.term, op.target)}
    buffers = {layer.hidden: fused_loop.HIDDEN}
    for index, op in enumerate(layer.ops):
        if op.target not in buffers:
            in_use = {buffer for value, buffer in buffers.items() if last_use[value] >= index}
            buffers[op.target] = next(buffer for buffer in itertools.count() if buffer not in in_use)
    return buffers
