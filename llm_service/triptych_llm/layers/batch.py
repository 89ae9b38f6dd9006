"""The input of one forward pass, on the device. The tokens of all its sequences lie end to end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.cache_spec import CacheKind, LayerCache


class MediaTokens(NamedTuple):
    """The placeholder tokens of a batch, and the embeddings that replace them."""

    token_indices: Tensor
    embeddings: Tensor  # [tokens, hidden size], with any deepstack features beside them.


class OutputTokens(NamedTuple):
    """The tokens of a batch whose last hidden states will be used, and their own plans."""

    token_indices: Tensor
    plans: Mapping[CacheKind, Any]
    adapters: AdapterPlan | None


class ForwardBatch(NamedTuple):
    token_ids: Tensor
    positions: Tensor  # [3, tokens]: time, row and column, which for text are equal.
    plans: Mapping[CacheKind, Any]  # A PagedAttention, or for a recurrent kind a RecurrentPlan.
    kv_caches: Mapping[LayerCache, Any]  # A KvCache, or a RecurrentState.
    media: MediaTokens | None = None
    cross_tokens: Tensor | None = None  # The indices of those that cross-attend, which that kind's plan covers.
    adapters: AdapterPlan | None = None  # Of all the tokens. None if they are all the base model's.
    cross_adapters: AdapterPlan | None = None  # Of `cross_tokens`.
    outputs: OutputTokens | None = None  # Only for a decoder that `skips_unused_tokens`, and only if there are any.
