"""What a backend offers to decoders and towers.

Activations are contiguous tensors on the backend's device, in its dtype, with one row a token.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PAGE = 16
"""Tokens in a page of the KV cache. A scheduler's block is a whole number of pages."""

Activation = Literal["none", "gelu_tanh", "swiglu"]
"""What follows a product. With "swiglu" the weight is [gate; up] and the result silu(gate) * up."""

Integers = NDArray[np.int32]


class CannotLoad(ValueError):
    """The device, the dtype or the checkpoint's tensors rule out this model. The message is for users."""


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values, [pages, kv_heads, ...]. The rest of the layout is the backend's."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class PagedBatch:
    """Where a step's tokens sit. Each sequence's new tokens are the last of its context."""

    query_starts: Integers  # [sequences + 1]: sequence i owns rows query_starts[i]:query_starts[i + 1]
    context_lens: Integers  # [sequences], new tokens included
    page_table: Integers  # [sequences, most pages]
    slots: Integers  # [tokens]: page * PAGE + offset, where each new token's key and value go

    @classmethod
    def build(cls, sequences: Sequence[tuple[int, int, Sequence[int]]], block_size: int) -> "PagedBatch":
        """Lays out sequences given as (tokens already cached, new tokens, blocks)."""
        cached, new, blocks = zip(*sequences, strict=True)
        block_table = np.zeros((len(sequences), max(map(len, blocks))), np.int32)
        for row, ids in zip(block_table, blocks, strict=True):
            row[: len(ids)] = ids
        pages_per_block = block_size // PAGE
        pages = block_table[:, :, None] * pages_per_block + np.arange(pages_per_block, dtype=np.int32)
        page_table = pages.reshape(len(sequences), -1).astype(np.int32)
        query_starts = np.cumsum((0, *new), dtype=np.int32)
        owners = np.repeat(np.arange(len(sequences)), new)
        places = np.arange(query_starts[-1]) + (np.array(cached) - query_starts[:-1])[owners]
        slots = page_table[owners, places // PAGE] * PAGE + places % PAGE
        return cls(query_starts, np.add(cached, new, dtype=np.int32), page_table, slots.astype(np.int32))


class Linear(Protocol):
    """A weight in the form that its backend multiplies fastest."""

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T + bias). With `add_to`, adds that in place and returns `add_to`."""


class PagedAttention(Protocol):
    """Causal attention, planned once for a step and run for each layer."""

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        """Rotates queries and keys, writes keys and values to their slots, and returns the queries.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim]. `rotation` is float32 [tokens, head_dim]:
        each token's cosines, then its sines, so that positions of any kind fit.
        """

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        """[tokens, heads * head_dim] in and out."""


@dataclass(frozen=True)
class Heads:
    """The shape of grouped-query attention."""

    query: int
    kv: int
    dim: int

    @property
    def group(self) -> int:
        return self.query // self.kv


class Kernels(ABC):
    """One backend. Use it from one thread."""

    name: str
    device: torch.device
    dtype: torch.dtype  # Of activations and the KV cache.

    def place(self, tensor: Tensor) -> Tensor:
        """A copy of `tensor` that can be an activation or a norm's weight."""
        return tensor.to(self.device, self.dtype, copy=True).contiguous()

    def share_cores(self, sharing: bool) -> None:  # noqa: B027  # Only a CPU backend has anything to do.
        """Says whether another process is computing on this machine's cores."""

    @abstractmethod
    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        """Prepares a [outputs, inputs] weight, given as the checkpoint stores it."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def new_cache(self, pages: int, heads: Heads) -> KvCache:
        """An uninitialised cache. No kernel lets an unwritten slot affect its result."""

    @abstractmethod
    def plan(self, batch: PagedBatch, heads: Heads) -> PagedAttention: ...

    @abstractmethod
    def dense_attention(self, qkv: Tensor, items: int, heads: Heads) -> Tensor:
        """Unmasked attention within each of `items` equally long runs of rows, as in a tower."""
