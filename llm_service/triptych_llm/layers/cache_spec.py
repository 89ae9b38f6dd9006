"""What each layer keeps of a sequence, and what that costs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from triptych_kernels import CannotLoad, DeltaHeads, Heads


@dataclass(frozen=True)
class FullAttention:
    """A token attends to itself and all tokens before it."""

    heads: Heads
    two_way_media: bool = False  # Whether the embeddings of an unbroken run, such as an image's, all see each other.


@dataclass(frozen=True)
class SlidingWindow:
    """A token attends to the last `num_tokens`, itself included."""

    heads: Heads
    num_tokens: int
    two_way_media: bool = False


@dataclass(frozen=True)
class CrossAttention:
    """A token attends to media embeddings, whose keys and values are computed once."""

    heads: Heads


@dataclass(frozen=True)
class Recurrent:
    """A token updates a state, whose size does not depend on the sequence's length."""

    heads: DeltaHeads


SelfAttention = FullAttention | SlidingWindow
CacheKind = SelfAttention | CrossAttention | Recurrent


class LayerCache(NamedTuple):
    """A layer's statement of its cache, and its key to that cache in a batch."""

    layer: int
    kind: Any  # A CacheKind. The layer knows which.


@dataclass(frozen=True)
class KvCacheSpec:
    """The caches of a decoder's layers. A layer that shares another's uses that one's LayerCache."""

    layers: Sequence[LayerCache]
    max_positions: int
    shared: Sequence[LayerCache] = ()  # For each layer that keeps nothing itself, the cache that it reads.
    longest_two_way_run: int = 0  # Of embeddings. A step takes one run whole, even beyond its budget.

    def __post_init__(self) -> None:
        if not self.self_layers:
            raise CannotLoad("at least one of the decoder's layers must have self-attention")
        if self.cross_layers and len({cache.kind.heads for cache in self.layers}) != 1:
            raise CannotLoad("in a decoder with cross-attention, every layer must have the same heads")

    @property
    def heads(self) -> Heads:
        """Those of the first layer with self-attention. Other layers may differ."""
        return self.self_layers[0].kind.heads

    @functools.cached_property
    def self_layers(self) -> list[LayerCache]:
        return [cache for cache in self.layers if isinstance(cache.kind, SelfAttention)]

    @functools.cached_property
    def cross_layers(self) -> list[LayerCache]:
        return [cache for cache in self.layers if isinstance(cache.kind, CrossAttention)]

    @functools.cached_property
    def recurrent_layers(self) -> list[LayerCache]:
        return [cache for cache in self.layers if isinstance(cache.kind, Recurrent)]

    @property
    def cross_packing(self) -> int:
        """How many cross-attention embeddings fit in one token's slot."""
        return len(self.self_layers) // len(self.cross_layers) if self.cross_layers else 1

    @property
    def two_way_media(self) -> bool:
        return any(cache.kind.two_way_media for cache in self.self_layers)

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state, or one snapshot of it."""
        return sum(cache.kind.heads.state_bytes for cache in self.recurrent_layers)

    def token_bytes(self, item_bytes: int) -> int:
        """Of the keys and values of a token that every layer still sees."""
        return sum(2 * cache.kind.heads.kv * cache.kind.heads.dim * item_bytes for cache in self.self_layers)
