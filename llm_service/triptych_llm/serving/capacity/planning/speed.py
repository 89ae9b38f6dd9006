"""An estimate of a card's time for a decode step and for a prompt, from its rates."""

import re
from typing import NamedTuple

import torch

from triptych_kernels.packed_weight import MOST_FUSED_TOKENS
from triptych_llm.layers.cache_spec import CacheKind, CrossAttention, Recurrent, SlidingWindow
from triptych_llm.serving.capacity.experts import DENSE
from triptych_llm.serving.capacity.planning.cards import NETWORK, Card
from triptych_llm.serving.capacity.planning.memory import MemoryPlan
from triptych_llm.serving.capacity.planning.model import Kind
from triptych_llm.serving.capacity.planning.sharding import ROW_PARALLEL
from triptych_llm.serving.capacity.planning.weights import Weight, rank_weights
from triptych_llm.worker.sizing import step_limits

NOTE = "an estimate of the card's work alone, not a measurement; the host and the encoder make a server slower"

# The shares of their peaks that memory, links and arithmetic are taken to reach.
_BANDWIDTH_SHARE = 0.8
_ARITHMETIC_SHARE = 0.6

_LAUNCH_S = 10e-6  # For Python to launch a kernel.
_LAYER_LAUNCHES = 12
_REFERENCE_LAUNCHES = 50  # The reference kernels take more for a layer's norms, rotation and attention.
_REFERENCE_KV_PASSES = 3  # They copy keys and values before they attend.
_REFERENCE_EXPERT_LAUNCHES = 10  # They run each chosen expert in turn.
_REFERENCE_RECURRENT_LAUNCHES = 50
_REFERENCE_STATE_PASSES = 10  # Each operation on a state makes a new one.

_CROSS_KV = re.compile(r"\.(cross|encoder)_attn\.[kv]_proj$")


class Decoding(NamedTuple):
    """What a request attends to when its answer is half done."""

    context_tokens: float
    cross_embeddings: int


class CardTimes:
    """Those of the first rank, for which no other has to wait longer."""

    def __init__(self, memory: MemoryPlan, card: Card, request: Decoding) -> None:
        self._memory = memory
        self._card = card
        self._request = request
        self._item_bytes = memory.backend.dtype.itemsize
        self._is_reference = memory.backend.name == "reference"
        spec = memory.spec
        idle = [] if request.cross_embeddings else spec.cross_layers
        caches = [cache for cache in (*spec.layers, *spec.shared) if cache not in idle]
        self._skipped = {cache.layer for cache in idle} - {cache.layer for cache in caches}
        self._attention = [cache.kind for cache in caches if not isinstance(cache.kind, Recurrent)]
        weights = rank_weights(memory.model, memory.settings, memory.backend, 0)
        self._tables = [weight for weight in weights if ".embed_tokens" in weight.part.module]
        self._weights = list(filter(self._is_read, weights))
        self._dense = [weight for weight in self._weights if weight.part.experts == DENSE]
        self._experts = [weight for weight in self._weights if weight.part.experts != DENSE]

    def decode_seconds(self, num_requests: int) -> float:
        """Of a step that gives each a token. The card's work comes in turns, while the host launches what follows."""
        widens = self._is_reference or num_requests > MOST_FUSED_TOKENS
        matmuls_s = self._matmuls_s(self._dense, num_requests, widens)
        matmuls_s += self._matmuls_s(self._experts, num_requests, widens=self._is_reference)
        caches_s = self._attention_s(num_requests) + self._recurrence_s(num_requests)
        collectives_s = self._collectives_s(num_requests, num_logits=num_requests)
        return max(matmuls_s + caches_s + collectives_s, self._launches_s(num_requests))

    def prompt_seconds(self, num_tokens: int) -> float:
        """A prompt's share of steps that are full of such prompts. Only its last token needs the head."""
        step_tokens, _ = step_limits(self._memory.settings, on_cpu=False)
        in_layers = [weight for weight in self._dense if weight.part.layer is not None]
        step_s = self._matmuls_s(in_layers, step_tokens, widens=True) + self._collectives_s(step_tokens, num_logits=0)
        step_s += self._matmuls_s(self._experts, step_tokens, widens=self._is_reference)
        attention_s = self._kernel_s(0, self._attention_operations(context_tokens=num_tokens / 2))
        return num_tokens * (step_s / step_tokens + attention_s)

    def weight_bytes(self, num_requests: int) -> int:
        """Those that a decode step reads: of the experts only the chosen, and of a table next to nothing."""
        return round(_bytes_read(self._weights, num_requests))

    def _is_read(self, weight: Weight) -> bool:
        """Media's keys and values are projected only once, and text alone skips a layer that only cross-attends."""
        is_skipped = _CROSS_KV.search(weight.part.module) or weight.part.layer in self._skipped
        return weight.part.kind is Kind.LINEAR and not is_skipped

    def _matmuls_s(self, weights: list[Weight], num_tokens: int, widens: bool) -> float:
        moved_bytes = _bytes_read(weights, num_tokens)
        if widens:  # The widened copy is written, and read.
            moved_bytes += 2 * self._item_bytes * _elements_read([w for w in weights if w.is_packed], num_tokens)
        return self._kernel_s(moved_bytes, 2 * num_tokens * _elements_read(weights, 1))

    def _attention_s(self, num_requests: int) -> float:
        """A layer that shares another's keys and values reads them again."""
        kv_dtype = self._memory.kv_dtype
        value_bytes = kv_dtype.itemsize * (_REFERENCE_KV_PASSES if self._is_reference else 1)
        if self._is_reference and kv_dtype != self._memory.backend.dtype:  # The widened copy is written, and read.
            value_bytes += 2 * self._item_bytes
        context = self._request.context_tokens
        kv_values = sum(self._keys(kind, context) * 2 * kind.heads.kv * kind.heads.dim for kind in self._attention)
        return num_requests * self._kernel_s(kv_values * value_bytes, self._attention_operations(context))

    def _attention_operations(self, context_tokens: float) -> float:
        """For one token."""
        return sum(self._keys(kind, context_tokens) * 4 * kind.heads.query_width for kind in self._attention)

    def _recurrence_s(self, num_requests: int) -> float:
        """Each state is read and written."""
        passes = _REFERENCE_STATE_PASSES if self._is_reference else 2
        return self._kernel_s(num_requests * passes * self._memory.spec.state_bytes, operations=0)

    def _keys(self, kind: CacheKind, context_tokens: float) -> float:
        if isinstance(kind, CrossAttention):
            return self._request.cross_embeddings
        if isinstance(kind, SlidingWindow):
            return min(kind.num_tokens, context_tokens)
        return context_tokens

    def _kernel_s(self, moved_bytes: float, operations: float) -> float:
        """Memory and arithmetic overlap, so the slower one counts."""
        card = self._card
        tflops = card.float32_tflops if self._memory.backend.dtype == torch.float32 else card.half_tflops
        return max(
            moved_bytes / (card.gb_per_s * 1e9 * _BANDWIDTH_SHARE), operations / (tflops * 1e12 * _ARITHMETIC_SHARE)
        )

    def _collectives_s(self, num_tokens: int, num_logits: int) -> float:
        """An all-reduce follows each embedding and row-parallel layer, and a ring sends its rows twice."""
        settings = self._memory.settings
        if (num_ranks := settings.tensor_parallel_size) == 1:
            return 0.0
        link = NETWORK if settings.nnodes > 1 else self._card.link
        parts = (weight.part for weight in self._weights if ".shared_expert." not in weight.part.module)
        widths = [part.rows for part in parts if part.module.endswith(ROW_PARALLEL)]
        widths += [weight.part.columns for weight in self._tables]
        vocab_size = self._memory.model.text_config.vocab_size
        values = (num_tokens * 2 * sum(widths) + num_logits * vocab_size) * (num_ranks - 1) / num_ranks
        sending_s: float = values * self._item_bytes / (link.gb_per_s * 1e9 * _BANDWIDTH_SHARE)
        return sending_s + (len(widths) + 1) * link.latency_us * 1e-6

    def _launches_s(self, num_requests: int) -> float:
        """Nothing, where the step is replayed as a CUDA graph."""
        if not (self._is_reference or self._memory.settings.enforce_eager):
            return 0.0
        num_recurrent = len(self._memory.spec.recurrent_layers)
        launches: float = (len(self._attention) + num_recurrent) * _LAYER_LAUNCHES
        if self._is_reference:
            experts = self._memory.model.experts
            expert_layers = len({weight.part.layer for weight in self._experts})
            chosen = expert_layers * experts.num_experts * experts.share_read(num_requests)
            launches += len(self._attention) * _REFERENCE_LAUNCHES
            launches += num_recurrent * _REFERENCE_RECURRENT_LAUNCHES + chosen * _REFERENCE_EXPERT_LAUNCHES
        return launches * _LAUNCH_S


def _bytes_read(weights: list[Weight], num_tokens: int) -> float:
    return sum(weight.num_bytes * weight.part.experts.share_read(num_tokens) for weight in weights)


def _elements_read(weights: list[Weight], num_tokens: int) -> float:
    return sum(weight.num_elements * weight.part.experts.share_read(num_tokens) for weight in weights)
