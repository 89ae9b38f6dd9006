"""An estimate of a decode step's time, from a card's rates. It has never been compared with a card."""

import re
from typing import NamedTuple

import torch

from triptych_kernels.packed_weight import MOST_FUSED_TOKENS
from triptych_llm.layers.cache_spec import CacheKind, CrossAttention, SlidingWindow
from triptych_llm.serving.capacity.planning.cards import NETWORK, Card
from triptych_llm.serving.capacity.planning.memory import MemoryPlan
from triptych_llm.serving.capacity.planning.model import Kind
from triptych_llm.serving.capacity.planning.weights import ROW_PARALLEL, Weight, rank_weights

NOTE = "an estimate from the card's bandwidth and arithmetic, never measured"

# The shares of their peaks that memory, links and arithmetic are taken to reach.
_BANDWIDTH_SHARE = 0.8
_ARITHMETIC_SHARE = 0.6

_LAUNCH_S = 10e-6  # For Python to launch a kernel.
_LAYER_LAUNCHES = 12
_REFERENCE_LAUNCHES = 12  # The reference kernels attend for each sequence in turn.
_REFERENCE_KV_PASSES = 3  # They also copy its pages first.

_CROSS_KV = re.compile(r"\.(cross|encoder)_attn\.[kv]_proj$")


class Decoding(NamedTuple):
    """What a request attends to when its answer is half done."""

    context_tokens: float
    cross_embeddings: int


class DecodeStep:
    """A step in which each request gets one token, on the first rank, for which no other has to wait longer."""

    def __init__(self, memory: MemoryPlan, card: Card, request: Decoding) -> None:
        self._memory = memory
        self._card = card
        self._request = request
        self._item_bytes = memory.backend.dtype.itemsize
        self._is_reference = memory.backend.name == "reference"
        self._caches = memory.spec.layers if request.cross_embeddings else memory.spec.self_layers
        self._skipped = {cache.layer for cache in memory.spec.cross_layers} - {cache.layer for cache in self._caches}
        self._weights = list(filter(self._is_read, rank_weights(memory.model, memory.settings, memory.backend, 0)))

    def seconds(self, num_requests: int) -> float:
        """The card's work comes in turns, while the host launches what follows."""
        device_s = self._matmuls_s(num_requests) + self._attention_s(num_requests) + self._collectives_s(num_requests)
        return max(device_s, self._launches_s(num_requests))

    def _is_read(self, weight: Weight) -> bool:
        """Media's keys and values are projected only once, and text alone skips a layer that only cross-attends."""
        layer = re.search(r"\.layers\.(\d+)\.", weight.part.module)
        is_skipped = _CROSS_KV.search(weight.part.module) or (layer and int(layer[1]) in self._skipped)
        return weight.part.kind is Kind.LINEAR and not is_skipped

    def _matmuls_s(self, num_requests: int) -> float:
        moved_bytes = sum(weight.num_bytes * weight.share_read(num_requests) for weight in self._weights)
        if self._is_reference or num_requests > MOST_FUSED_TOKENS:  # The widened copy is written, and read.
            widened = sum(each.num_elements * each.share_read(num_requests) for each in self._weights if each.is_packed)
            moved_bytes += 2 * self._item_bytes * widened
        elements_per_token = sum(weight.num_elements * weight.share_read(1) for weight in self._weights)
        return self._kernel_s(moved_bytes, 2 * num_requests * elements_per_token)

    def _attention_s(self, num_requests: int) -> float:
        heads = self._memory.spec.heads
        keys = num_requests * sum(self._keys(cache.kind) for cache in self._caches)
        passes = _REFERENCE_KV_PASSES if self._is_reference else 1
        kv_bytes = keys * 2 * heads.kv * heads.dim * self._item_bytes
        return self._kernel_s(passes * kv_bytes, keys * 4 * heads.query * heads.dim)

    def _keys(self, kind: CacheKind) -> float:
        if isinstance(kind, CrossAttention):
            return self._request.cross_embeddings
        if isinstance(kind, SlidingWindow):
            return min(kind.num_tokens, self._request.context_tokens)
        return self._request.context_tokens

    def _kernel_s(self, moved_bytes: float, operations: float) -> float:
        """Memory and arithmetic overlap, so the slower one counts."""
        card = self._card
        tflops = card.float32_tflops if self._memory.backend.dtype == torch.float32 else card.half_tflops
        return max(
            moved_bytes / (card.gb_per_s * 1e9 * _BANDWIDTH_SHARE), operations / (tflops * 1e12 * _ARITHMETIC_SHARE)
        )

    def _collectives_s(self, num_requests: int) -> float:
        """An all-reduce follows the embedding and each row-parallel layer, and a ring sends its rows twice."""
        settings = self._memory.settings
        if (num_ranks := settings.tensor_parallel_size) == 1:
            return 0.0
        link = NETWORK if settings.nnodes > 1 else self._card.link
        text = self._memory.model.text_config
        all_reduces = 1 + sum(weight.part.module.endswith(ROW_PARALLEL) for weight in self._weights)
        values = num_requests * (2 * all_reduces * text.hidden_size + text.vocab_size) * (num_ranks - 1) / num_ranks
        sending_s: float = values * self._item_bytes / (link.gb_per_s * 1e9 * _BANDWIDTH_SHARE)
        return sending_s + (all_reduces + 1) * link.latency_us * 1e-6

    def _launches_s(self, num_requests: int) -> float:
        """Nothing, where the step is replayed as a CUDA graph."""
        if not (self._is_reference or self._memory.settings.enforce_eager or self._request.cross_embeddings):
            return 0.0
        for_attention = _REFERENCE_LAUNCHES * num_requests if self._is_reference else 0
        return len(self._caches) * (_LAYER_LAUNCHES + for_attention) * _LAUNCH_S
