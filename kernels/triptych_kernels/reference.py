"""The plain PyTorch twin of every kernel. It runs on any device, and tests compare the others with it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.interface import PAGE, Activation, Heads, Kernels, KvCache, Linear, PagedAttention, PagedBatch


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "swiglu": swiglu,
}


def split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Queries, keys and values as [..., heads, head_dim] views."""
    return qkv.unflatten(-1, (-1, heads.dim)).split_with_sizes([heads.query, heads.kv, heads.kv], dim=-2)


@dataclass(frozen=True)
class TorchLinear:
    weight: Tensor
    bias: Tensor | None
    activate: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        y = self.activate(functional.linear(x, self.weight, self.bias))
        return y if add_to is None else add_to.add_(y)


class ReferenceAttention:
    """Gathers each sequence's pages and attends to the copy."""

    def __init__(self, batch: PagedBatch, heads: Heads, device: torch.device) -> None:
        self._batch, self._heads = batch, heads
        self._slots = torch.from_numpy(batch.slots).to(device, torch.long)
        self._page_table = torch.from_numpy(batch.page_table).to(device, torch.long)

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        cos, sin = rotation[:, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            first, second = x.float().chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)

        queries, keys, values = split_heads(qkv, self._heads)
        pages, offsets = self._slots // PAGE, self._slots % PAGE
        cache.keys[pages, :, offsets] = rotate(keys)
        cache.values[pages, :, offsets] = values
        return rotate(queries).flatten(1)

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        out = torch.empty_like(queries)
        starts = self._batch.query_starts.tolist()
        for i, length in enumerate(self._batch.context_lens.tolist()):
            rows = slice(starts[i], starts[i + 1])
            pages = self._page_table[i, : -(-length // PAGE)]
            k, v = (part[pages].transpose(0, 1).flatten(1, 2)[:, :length] for part in (cache.keys, cache.values))
            q = queries[rows].unflatten(1, (-1, self._heads.dim)).transpose(0, 1)
            visible = torch.ones(q.shape[1], length, dtype=torch.bool, device=q.device).tril(length - q.shape[1])
            mixed = functional.scaled_dot_product_attention(q[None], k[None], v[None], visible, enable_gqa=True)
            out[rows] = mixed[0].transpose(0, 1).flatten(1)
        return out


class ReferenceKernels(Kernels):
    name = "reference"
    _activations = ACTIVATIONS

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        placed_bias = None if bias is None else self.place(bias)
        return TorchLinear(self.place(weight), placed_bias, self._activations[activation])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def new_cache(self, pages: int, heads: Heads) -> KvCache:
        both = torch.empty(2, pages, heads.kv, PAGE, heads.dim, device=self.device, dtype=self.dtype)
        return KvCache(both[0], both[1])

    def plan(self, batch: PagedBatch, heads: Heads) -> PagedAttention:
        return ReferenceAttention(batch, heads, self.device)

    def dense_attention(self, qkv: Tensor, items: int, heads: Heads) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in split_heads(qkv.unflatten(0, (items, -1)), heads))
        mixed = functional.scaled_dot_product_attention(q, k, v, enable_gqa=heads.group > 1)
        return mixed.transpose(1, 2).reshape(qkv.shape[0], -1)
