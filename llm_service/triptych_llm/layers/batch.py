"""The input of one forward pass, on the device. The tokens of all its sequences lie end to end."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from triptych_kernels import KvCache, PagedAttention
from triptych_llm.layers.cache_spec import CacheKind, LayerCache


class MediaTokens(NamedTuple):
    """The placeholder tokens of a batch, and the embeddings that replace them."""

    token_indices: Tensor
    embeddings: Tensor  # [tokens, hidden size], with any deepstack features beside them.


class CrossTokens(NamedTuple):
    """The tokens of a batch that cross-attend. The plan of CrossAttention covers these, and no others."""

    token_indices: Tensor
    follows_media: Tensor  # [tokens, 1]: 0 for text before the first media item, and otherwise 1.


class ForwardBatch(NamedTuple):
    token_ids: Tensor
    positions: Tensor  # [3, tokens]: time, row and column, which for text are equal.
    plans: Mapping[CacheKind, PagedAttention]
    kv_caches: Mapping[LayerCache, KvCache]
    media: MediaTokens | None = None
    cross: CrossTokens | None = None
