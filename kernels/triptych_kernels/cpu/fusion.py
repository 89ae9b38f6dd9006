"""Joins consecutive layers into one call of the fused loop, where their traces allow it."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cpu import attention, delta_rule, fused_loop, low_rank, matmul, tracer
from triptych_kernels.cpu.linear import LARGE_ROWS
from triptych_kernels.cpu.memory import activations
from triptych_kernels.cpu.recurrent import weight_fields
from triptych_kernels.cpu.tracer import Input, Op, Trace, Traced, trace
from triptych_kernels.interface import AttentionBatch, AttentionKind, Layer, LayerSequence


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

    def __call__(self, hidden: Tensor, inputs: Any, batch: AttentionBatch) -> None:
        if self._base.uses_blas and len(hidden) >= LARGE_ROWS:
            self._plain(hidden, inputs, batch)
        elif batch.adapters is None:
            self._base(hidden, inputs, batch)
        else:
            self._adapted(hidden, inputs, batch)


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
        self._state_keys = list(tables.state_keys)
        self._inputs = list(tables.inputs)
        self._num_buffers = int(self._ops["target"].max()) + 1
        self._buffer_width = max(op.target.width for each in traces for op in each.ops)
        self._hidden_size = traces[0].hidden.width
        self._kv_caches: Mapping[Any, Any] | None = None

    def __call__(self, hidden: Tensor, inputs: Any, batch: AttentionBatch) -> None:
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
        self._look_up(batch.kv_caches)
        fused_loop.run(
            self._ops, self._norms, self._matmuls, self._factors, adapters.groups if adapters else low_rank.NO_GROUPS,
            np.array([plan.fields for plan in plans], attention.PLAN), self._caches,
            np.array([plan.fields for plan in recurrences], delta_rule.PLAN), self._states, self._delta_weights,
            hidden.numpy(), self._input_addresses(inputs, tokens), buffers, self._threads,
        )  # fmt: skip

    def _input_addresses(self, inputs: Any, tokens: int) -> Any:
        tensors = [inputs if each.key is None else inputs[each.key] for each in self._inputs]
        for each, tensor in zip(self._inputs, tensors, strict=True):
            if tensor.shape != (tokens, each.width) or tensor.dtype != torch.float32 or not tensor.is_contiguous():
                raise ValueError(f"an input of the layers must be contiguous float32 of {(tokens, each.width)}")
        return np.array([tensor.data_ptr() for tensor in tensors], np.int64)

    def _look_up(self, kv_caches: Mapping[Any, Any]) -> None:
        """Every step of a running service has the same caches and states, so they are looked up once."""
        if kv_caches is not self._kv_caches:
            caches = [attention.cache_fields(kv_caches[key]) for key in self._cache_keys]
            addresses = [tensor.data_ptr() for key in self._state_keys for tensor in vars(kv_caches[key]).values()]
            self._caches = np.array(caches, attention.CACHE)
            self._states = np.array(addresses, np.int64).reshape(-1, 2)
            self._kv_caches = kv_caches


class _Tables:
    """The entries of the fused loop's tables, while they are collected."""

    def __init__(self) -> None:
        self.ops: list[tuple[float, ...]] = []
        self.norms: list[tuple[float, ...]] = []
        self.linears: list[Any] = []
        self.term_buffers: dict[int, int] = {}  # Of those matmuls that have an adapter term.
        self.factors: list[Any] = []  # Each adapted module's, for all adapters.
        self.kinds: dict[AttentionKind, int] = {}  # Each with its place in the table.
        self.recurrent_kinds: dict[Hashable, int] = {}
        self.delta_weights: list[tuple[float, ...]] = []
        self.cache_keys: dict[Hashable, int] = {}
        self.state_keys: dict[Hashable, int] = {}
        self.inputs: dict[Input, int] = {}

    def add(self, layer: Trace) -> None:
        buffers = _assign_buffers(layer)
        for op in layer.ops:
            fields = {"source": buffers[op.source], "target": buffers[op.target], "width": op.target.width}
            described = fields | self._add_work(op, buffers)
            self.ops.append(tuple(described.get(name, 0) for name in fused_loop.OP.names or ()))

    def _add_work(self, op: Op, buffers: Mapping[Traced, int]) -> dict[str, float]:
        """Gives the operation's fields that say what its work is."""
        match op.work:
            case tracer.Matmul(linear, adds, term):
                if term:
                    self.term_buffers[len(self.linears)] = buffers[term]
                self.linears.append(linear)
                return {"code": fused_loop.MATMUL, "entry": len(self.linears) - 1, "adds": adds}
            case tracer.LowRank(term):
                modules = len(term.table)
                self.factors.extend(term.table)
                return {"code": fused_loop.LOW_RANK, "entry": len(self.factors) - modules, "modules": modules}
            case tracer.Norm(weight, bias, eps):
                size = weight.shape[-1]
                bias_address = 0 if bias is None else bias.data_ptr()
                self.norms.append((weight.data_ptr(), bias_address, op.source.width, weight.numel() // size, size, eps))
                return {"code": fused_loop.NORM, "entry": len(self.norms) - 1}
            case tracer.Add():
                return {"code": fused_loop.ADD}
            case tracer.Scale(factor):
                return {"code": fused_loop.SCALE, "factor": factor}
            case tracer.Multiply(factors):
                return {"code": fused_loop.MULTIPLY, "input": _place(self.inputs, factors)}
            case tracer.Gate(gates):
                return {"code": fused_loop.GATE, "second": buffers[gates], "gates_width": gates.width}
            case tracer.Native(native, second, adds):
                code = {"function": native.function, "record": native.record.ctypes.data, "tasks": native.num_tasks}
                return {"code": fused_loop.NATIVE, "second": buffers[second or op.source], "adds": adds, **code}
            case tracer.Recur(kind, cache_key, weights):
                self.delta_weights.append(weight_fields(weights))
                places = {"entry": _place(self.recurrent_kinds, kind), "cache": _place(self.state_keys, cache_key)}
                return {"code": fused_loop.RECUR, "weights": len(self.delta_weights) - 1, **places}
            case tracer.Rotate(kind, rotation):
                places = {"entry": _place(self.kinds, kind), "input": _place(self.inputs, rotation)}
                return {"code": fused_loop.ROTATE, **places}
            case tracer.RotateAndStore(kind, cache_key, rotation):
                places = {"entry": _place(self.kinds, kind), "cache": _place(self.cache_keys, cache_key)}
                return {"code": fused_loop.ROTATE_AND_STORE, "input": _place(self.inputs, rotation), **places}
            case tracer.Attend(kind, cache_key):
                places = {"entry": _place(self.kinds, kind), "cache": _place(self.cache_keys, cache_key)}
                return {"code": fused_loop.ATTEND, **places}


def _place(table: dict[Any, int], key: object) -> int:
    """The key's place in the table, which it joins if it is new."""
    return table.setdefault(key, len(table))


def _assign_buffers(layer: Trace) -> dict[Traced, int]:
    """Gives each result the first buffer whose content is no longer needed, so that few stay in the CPU's cache."""
    last_use = {value: index for index, op in enumerate(layer.ops) for value in (op.source, op.term, op.target)}
    buffers = {layer.hidden: fused_loop.HIDDEN}
    for index, op in enumerate(layer.ops):
        if op.target not in buffers:
            in_use = {buffer for value, buffer in buffers.items() if last_use[value] >= index}
            buffers[op.target] = next(buffer for buffer in itertools.count() if buffer not in in_use)
    return buffers
