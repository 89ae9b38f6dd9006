"""Attention over the paged KV cache."""

from torch import Tensor

from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import LayerCache


def self_attention(qkv: Tensor, rotation: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
    """Rotates queries and keys, stores keys and values, and attends to what the layer's kind of cache holds."""
    plan = batch.plans[cache.kind]
    kv_cache = batch.kv_caches[cache]
    return plan.attend(plan.rotate_and_store(qkv, rotation, kv_cache), kv_cache)


def store_kv(qkv: Tensor, rotation: Tensor, batch: ForwardBatch, cache: LayerCache) -> None:
    """The part of `self_attention` that later tokens depend on."""
    batch.plans[cache.kind].rotate_and_store(qkv, rotation, batch.kv_caches[cache])


def shared_attention(queries: Tensor, rotation: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
    """Rotates queries, and attends to the keys and values that an earlier layer has stored in its `cache`."""
    plan = batch.plans[cache.kind]
    return plan.attend(plan.rotate(queries, rotation), batch.kv_caches[cache])


def cross_attention(queries: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
    """Attends to the stored keys and values of media embeddings. `queries` are those of `batch.cross_tokens`."""
    return batch.plans[cache.kind].attend(queries, batch.kv_caches[cache])
