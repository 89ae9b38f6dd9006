"""Finds out what a layer does, by calling it with placeholders in place of tensors.

The CPU kernels record an operation when they are given a placeholder. Anything else that a layer tries with one fails,
and that layer is then left to run as it is written.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from triptych_kernels.interface import AttentionKind, Layer
from triptych_kernels.recurrent import DeltaWeights


class Traced:
    """A placeholder for activations of [tokens, width]."""

    def __init__(self, width: int, ops: list["Op"]) -> None:
        self.width = width
        self._ops = ops

    def record(self, work: "Work", reads_width: int, target: "Traced | int") -> Any:
        """Notes an operation that reads this, and writes to `target` or to new activations of that width."""
        result = Traced(target, self._ops) if isinstance(target, int) else target
        if self.width != reads_width or not isinstance(result, Traced):
            raise TypeError("the operation does not fit the placeholder")
        self._ops.append(Op(work, self, result))
        return result

    def add_(self, other: object) -> Any:
        if not isinstance(other, Traced):
            raise TypeError("the layer adds something of its own")
        return other.record(Add(), self.width, self)

    def mul_(self, factor: object) -> Any:
        if isinstance(factor, float):
            return self.record(Scale(factor), self.width, self)
        return self.record(Multiply(Input.of(factor, self.width)), self.width, self)


@dataclass(frozen=True, slots=True)
class Input:
    """A placeholder for a layer's second argument, or for one of its items: float32 [tokens, width]."""

    key: str | int | None = None
    width: int = 0  # Once an operation reads it.
    __iter__ = None

    def __getitem__(self, key: object) -> "Input":
        if self.key is not None or not isinstance(key, str | int):
            raise TypeError("the layer takes a part of a tensor")
        return Input(key)

    @classmethod
    def of(cls, value: object, width: int) -> "Input":
        if not isinstance(value, cls):
            raise TypeError("the layer has an input of its own")
        return cls(value.key, width)


class Norm(NamedTuple):
    """LayerNorm if there is a bias, and otherwise RMSNorm. A weight of [heads, size] normalises the first heads."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class Matmul(NamedTuple):
    linear: Any  # A PackedLinear.
    adds: bool  # Whether it adds to its target.
    term: Traced | None  # What adapters add before the activation.


class LowRank(NamedTuple):
    term: Any  # A PackedTerm.

    @classmethod
    def of(cls, term: Any, plan: object) -> "LowRank":
        if plan is not _ADAPTERS:
            raise TypeError("the layer has adapters of its own")
        return cls(term)


class Add(NamedTuple):
    """Adds the source to the target."""


class Scale(NamedTuple):
    factor: float


class Multiply(NamedTuple):
    input: Input


class Rotate(NamedTuple):
    kind: AttentionKind
    input: Input


class RotateAndStore(NamedTuple):
    kind: AttentionKind
    cache_key: Hashable
    input: Input


class Attend(NamedTuple):
    kind: AttentionKind
    cache_key: Hashable


class Gate(NamedTuple):
    gates: Traced


class Recur(NamedTuple):
    """Gated DeltaNet."""

    kind: Hashable
    cache_key: Hashable
    weights: DeltaWeights


class Native(NamedTuple):
    op: Any  # A NativeOp.
    second: Traced | None
    adds: bool


Work = Norm | Matmul | LowRank | Add | Scale | Multiply | Rotate | RotateAndStore | Attend | Gate | Recur | Native


class Op(NamedTuple):
    work: Work
    source: Traced
    target: Traced

    @property
    def term(self) -> Traced | None:
        """What it reads besides its source."""
        if isinstance(self.work, Gate):
            return self.work.gates
        if isinstance(self.work, Native):
            return self.work.second
        return self.work.term if isinstance(self.work, Matmul) else None


class Trace(NamedTuple):
    """A layer's operations, which read and update `hidden`."""

    hidden: Traced
    ops: list[Op]


def trace(layer: Layer, hidden_size: int, adapted: bool) -> Trace | None:
    """For a batch with adapters or without. None if the layer does anything that is not `Work`."""
    ops: list[Op] = []
    hidden: Any = Traced(hidden_size, ops)
    try:
        layer(hidden, Input(), _TracedBatch(_ADAPTERS if adapted else None))
    except (AttributeError, TypeError, IndexError):
        return None
    return Trace(hidden, ops) if ops else None


@dataclass(frozen=True, slots=True)
class _TracedCache:
    key: Hashable


@dataclass(frozen=True, slots=True)
class _TracedPlan:
    """Stands for a PagedAttention or a RecurrentPlan."""

    kind: Any

    def __call__(self, projected: Traced, weights: DeltaWeights, state: _TracedCache) -> Any:
        heads = self.kind.heads
        return projected.record(Recur(self.kind, state.key, weights), heads.input_width, heads.value_width)

    def rotate_and_store(self, qkv: Traced, rotation: object, cache: _TracedCache) -> Any:
        heads = self.kind.heads
        work = RotateAndStore(self.kind, cache.key, Input.of(rotation, heads.rotated_dim))
        return qkv.record(work, heads.qkv_width, heads.query_width)

    def rotate(self, queries: Traced, rotation: object) -> Any:
        heads = self.kind.heads
        work = Rotate(self.kind, Input.of(rotation, heads.rotated_dim))
        return queries.record(work, heads.query_width, heads.query_width)

    def attend(self, queries: Traced, cache: _TracedCache) -> Any:
        width = self.kind.heads.query_width
        return queries.record(Attend(self.kind, cache.key), width, width)


@dataclass(frozen=True, slots=True)
class _Placeholders:
    """Stands for a mapping, with a placeholder for any key."""

    make: Callable[[Any], Any]
    __iter__ = None

    def __getitem__(self, key: Hashable) -> Any:
        return self.make(key)


@dataclass(frozen=True, slots=True)
class _TracedBatch:
    adapters: object
    plans: _Placeholders = _Placeholders(_TracedPlan)
    kv_caches: _Placeholders = _Placeholders(_TracedCache)


_ADAPTERS = object()
