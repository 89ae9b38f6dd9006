"""What each attention layer keeps in the KV cache, and what that costs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triptych_kernels import CannotLoad, Heads


@dataclass(frozen=True)
class FullAttention:
    """A token attends to itself and all tokens before it."""

    heads: Heads


@dataclass(frozen=True)
class SlidingWindow:
    """A token attends to the last `num_tokens`, itself included."""

    heads: Heads
    num_tokens: int


@dataclass(frozen=True)
class CrossAttention:
    """A token attends to media embeddings, whose keys and values are computed once."""

    heads: Heads


CacheKind = FullAttention | SlidingWindow | CrossAttention


class LayerCache(NamedTuple):
    """An attention layer's statement of its cache, and its key to that cache in a batch."""

    layer: int
    kind: CacheKind


@dataclass(frozen=True)
class KvCacheSpec:
    """The caches of all a decoder's layers. A token's slot has room for each layer with self-attention."""

    layers: Sequence[LayerCache]
    max_positions: int

    def __post_init__(self) -> None:
        if len({cache.kind.heads for cache in self.layers}) != 1:
            raise CannotLoad("every layer's attention must have the same heads, since all share one pool of blocks")

    @property
    def heads(self) -> Heads:
        return self.layers[0].kind.heads

    @functools.cached_property
    def self_layers(self) -> list[LayerCache]:
        return [cache for cache in self.layers if not isinstance(cache.kind, CrossAttention)]

    @functools.cached_property
    def cross_layers(self) -> list[LayerCache]:
        return [cache for cache in self.layers if isinstance(cache.kind, CrossAttention)]

    @property
    def cross_packing(self) -> int:
        """How many cross-attention embeddings fit in one token's slot."""
        return len(self.self_layers) // len(self.cross_layers) if self.cross_layers else 1

    def token_bytes(self, item_bytes: int) -> int:
        return 2 * len(self.self_layers) * self.heads.kv * self.heads.dim * item_bytes
