"""What a backend offers to decoders and towers.

Activations are contiguous tensors on the backend's device, in its dtype, with one row for each token.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from triptych_kernels.experts import ExpertBank, ExpertWeights, Routing
from triptych_kernels.low_rank import AdapterBank, AdapterPlan
from triptych_kernels.paged_batch import Integers, PagedBatch
from triptych_kernels.quantized_weight import QuantizedWeight
from triptych_kernels.recurrent import DeltaHeads, RecurrentPlan, RecurrentState, StateBatch
from triptych_kernels.sampling import drawing, penalizing
from triptych_kernels.transfers import upload

Activation = Literal["none", "gelu", "gelu_tanh", "quick_gelu", "swiglu", "geglu"]
"""What follows a matmul."""

GATED: tuple[Activation, ...] = ("swiglu", "geglu")
"""With these the weight is [gate; up], and the result silu(gate) * up or gelu_tanh(gate) * up."""


class CannotLoad(ValueError):
    """The device, the dtype or the checkpoint's tensors rule out this model. The message is for users."""


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values, [pages, kv_heads, ...]. The rest of the layout is the backend's.

    A store rounds to nearest even and saturates, and NaN stays NaN. An FP8 cache holds each key and value divided by
    its scale. In any other, the scales are 1.
    """

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0
    value_scale: float = 1.0


class Run(NamedTuple):
    """Consecutive tokens of a tower's batch that attend only to each other."""

    tokens: int
    padding: int = 0  # This many of the last tokens see only the tokens before them.


class Linear(Protocol):
    """A linear layer's weight, in the form that its backend multiplies fastest."""

    def __call__(self, x: Tensor, add_to: Tensor | None = None, adapter_term: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T + bias + adapter_term). With `add_to`, adds that in place and returns `add_to`."""


class PagedAttention(Protocol):
    """Attention over a cache, planned once for a step and run for each layer."""

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        """Rotates queries and keys, writes keys and values to their slots, and returns the queries.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim]. `rotation` is float32 [tokens, rotated_dim]:
        each token's cosines, then its sines, so that positions of any kind fit.
        """

    def rotate(self, queries: Tensor, rotation: Tensor) -> Tensor:
        """Rotates queries alone, for a layer that has no keys and values of its own."""

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        """[tokens, heads * head_dim] in and out."""


class DenseAttention(Protocol):
    """A tower's attention, planned once for a batch and run for each layer."""

    def __call__(self, qkv: Tensor, rotation: Tensor | None = None) -> Tensor:
        """The arguments are those of `rotate_and_store`."""


@dataclass(frozen=True)
class Heads:
    """The shape of grouped-query attention."""

    query: int
    kv: int
    dim: int
    scale: float | None = None  # Of the scores, if it is not 1 / sqrt(dim).
    rotary_dim: int | None = None  # If only the start of each head is rotated.
    interleaved: bool = False  # Whether a rotated pair is two neighbours, and not an element of each half.

    @property
    def score_scale(self) -> float:
        return self.scale or self.dim**-0.5

    @property
    def rotated_dim(self) -> int:
        return self.rotary_dim or self.dim

    @property
    def group(self) -> int:
        return self.query // self.kv

    @property
    def query_width(self) -> int:
        return self.query * self.dim

    @property
    def qkv_width(self) -> int:
        return (self.query + 2 * self.kv) * self.dim


class AttentionKind(Protocol):
    """The key of a plan. Layers whose attention is of one kind share it."""

    @property
    def heads(self) -> Heads: ...


class AttentionBatch(Protocol):
    """What layers need of a step."""

    @property
    def plans(self) -> Mapping[Any, PagedAttention]:
        """By AttentionKind."""

    @property
    def kv_caches(self) -> Mapping[Any, KvCache]:
        """By any key that tells the layers apart."""

    @property
    def adapters(self) -> AdapterPlan | None:
        """None if every row is the base model's."""


Layer = Callable[[Tensor, Any, Any], None]
"""A decoder layer, called with (hidden, inputs, an AttentionBatch).

`inputs` is the tokens' rotation or, where layers differ, a mapping from names or numbers to such tensors.
It updates `hidden` in place and writes to its KV cache, and has no other effect. What it does may depend only on its
arguments and on what it was built with.
"""


@dataclass(frozen=True)
class LayerSequence:
    """Layers that run one after another, as one Layer."""

    layers: Sequence[Layer]

    def __call__(self, hidden: Tensor, inputs: Any, batch: AttentionBatch) -> None:
        for layer in self.layers:
            layer(hidden, inputs, batch)


class Kernels(ABC):
    """A backend: the operations that decoders and towers are made of, on one device. Use it from one thread."""

    name: str
    device: torch.device
    dtype: torch.dtype  # Of activations.
    kv_dtype: torch.dtype  # Of the KV cache: `dtype`, a 16-bit float or float8_e4m3fn.
    threads = 0  # That it computes with on a CPU.
    replays = False  # Whether a step may be recorded as a CUDA graph.
    attends_in_place = True  # Otherwise it copies keys, so its working memory depends on the contexts.

    @property
    def queues_work(self) -> bool:
        """Whether a call may return before the device has done its work."""
        return self.device.type != "cpu"

    def place(self, tensor: Tensor) -> Tensor:
        """A copy of `tensor` that can be an activation or a norm's weight."""
        return tensor.to(self.device, self.dtype, copy=True).contiguous()

    def place_table(self, table: Tensor) -> Tensor:
        """A copy of an embedding table with the same values, in a type no wider than its own."""
        return table.to(self.device, copy=True)

    def share_cores(self, sharing: bool) -> None:  # noqa: B027  # Only a CPU backend has anything to do.
        """Says whether another process is computing on this machine's cores."""

    def upload(self, tensor: Tensor) -> Tensor:
        """Moves it to the device, without waiting for the work that is queued there."""
        return upload(tensor, self.device)

    def fuse(self, layers: Sequence[Layer], hidden_size: int) -> LayerSequence:
        """The same layers, of which a backend may join some into faster calls. The result does not change."""
        return LayerSequence(layers)

    def penalize(self, logits: Tensor, entries: Tensor, rows: penalizing.PenaltyRows) -> None:
        """Applies the sampler's penalties to float32 logits, in place."""
        penalizing.penalize(logits, entries, rows)

    def choose(self, logits: Tensor, rows: drawing.DrawRows) -> Tensor:
        """A token for each row of float32 logits."""
        return drawing.choose(logits, rows)

    @abstractmethod
    def linear(
        self,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        activation: Activation = "none",
        exact: bool = False,
    ) -> Linear:
        """Prepares a [outputs, inputs] weight as the checkpoint stores it. Only its dtype rounds an `exact` one."""

    @abstractmethod
    def expert_bank(self, experts: Iterable[ExpertWeights], count: int, activation: Activation) -> ExpertBank:
        """Prepares one layer's `count` experts, taking one at a time. The activation is a gated one."""

    @abstractmethod
    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        """Each token's likeliest experts, weighted by the softmax over all experts, or with `normalize` over those."""

    @abstractmethod
    def adapter_bank(self, num_adapters: int, max_resident: int) -> AdapterBank: ...

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The weight may be float32 whatever the activations are, here and in `rms_norm_heads`."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> Tensor:
        """Normalises in place the first heads of each row, one for each row of `weights`, and returns `x`."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """Multiplies `x` in place by sigmoid(gates), and returns it. The gates have its shape, or one column."""

    @abstractmethod
    def new_cache(self, pages: int, heads: Heads) -> KvCache:
        """An uninitialised cache of `kv_dtype`. No kernel lets an unwritten slot affect its result."""

    @abstractmethod
    def store(self, kv: Tensor, slots: Integers, cache: KvCache) -> None:
        """Writes rows of [2 * kv_heads * head_dim], keys and then values, with no rotation."""

    @abstractmethod
    def stored_keys(self, cache: KvCache, pages: Tensor, head: int) -> Tensor:
        """One KV head's keys in these pages, as float32 [slots, head_dim]."""

    @abstractmethod
    def plan(self, batch: PagedBatch, heads: Heads) -> PagedAttention: ...

    def replan(self, planned: PagedAttention, batch: PagedBatch) -> None:
        """Only if `replays`: points a plan of decodes at as many others, in the same memory.

        Their page table may be narrower. A token whose slot is negative is not stored.
        """
        raise NotImplementedError

    @abstractmethod
    def new_state(self, slots: int, heads: DeltaHeads) -> RecurrentState:
        """One layer's uninitialised slots. No kernel lets a slot that it is not told to read affect its result."""

    @abstractmethod
    def plan_recurrent(self, batch: StateBatch, heads: DeltaHeads) -> RecurrentPlan: ...

    def replan_recurrent(self, planned: RecurrentPlan, batch: StateBatch) -> None:
        """Only if `replays`: points a plan at other slots for the same rows, in the same memory."""
        raise NotImplementedError

    @abstractmethod
    def plan_dense(self, runs: Sequence[Run], heads: Heads) -> DenseAttention: ...
