"""A prompt that is ready for the engine, and the limits that it must keep."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from triptych_common.errors import ContextLengthExceeded
from triptych_common.media import SAMPLE_RATE, Modality, Size
from triptych_common.settings import LlmSettings
from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.layers.cache_spec import KvCacheSpec
from triptych_llm.usage import MediaReport, Usage
from triptych_llm.worker.layout import CrossView, Layout


@dataclass(frozen=True)
class PromptLimits:
    """What the model, the KV cache and the server's flags let a prompt be."""

    max_model_len: int
    cache: CacheSize
    cross_packing: int  # Cross-attention embeddings in the KV slot of one token.
    min_output_tokens: int
    max_mm_tokens: int | None
    max_items: Mapping[str, int]  # By modality.

    @classmethod
    def of(cls, settings: LlmSettings, spec: KvCacheSpec, max_model_len: int, cache: CacheSize) -> "PromptLimits":
        return cls(
            max_model_len=max_model_len,
            cache=cache,
            cross_packing=spec.cross_packing,
            min_output_tokens=settings.min_output_tokens,
            max_mm_tokens=settings.max_mm_tokens,
            max_items=settings.limit_mm_per_prompt or {},
        )

    @property
    def kv_tokens(self) -> int:
        """The size of the KV cache."""
        return self.cache.num_tokens

    @property
    def block_size(self) -> int:
        return self.cache.block_size

    def cross_layout(self, num_embeddings: int, views: Sequence[CrossView] = ()) -> Layout:
        return Layout.for_cross_attention(num_embeddings, self.block_size, self.cross_packing, views)

    def cross_slots(self, num_embeddings: int) -> int:
        """The room that this many cross-attention embeddings take in the KV cache, in tokens."""
        return self.cross_layout(num_embeddings).cross_slots

    def cross_capacity(self, num_tokens: int) -> int:
        """The most cross-attention embeddings that the KV cache holds beside a sequence of this many tokens."""
        free_blocks = max(0, self.kv_tokens - num_tokens) // self.block_size
        return free_blocks * self.block_size * self.cross_packing

    def context(self, num_cross_embeddings: int, longest_run: int = 0) -> int:
        """The most tokens in a sequence. Cross-attention embeddings are not among them, but share the KV cache.

        A run of embeddings that must be computed in one step takes room too, if it is longer than a step.
        """
        return min(
            self.max_model_len, self.cache.longest_sequence(longest_run) - self.cross_slots(num_cross_embeddings)
        )

    def too_long(self, length: str, param: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(
            f"The prompt has {length}, but this model's maximum context length is {self.max_model_len} "
            "tokens, the answer included.",
            param,
        )


@dataclass(frozen=True)
class PlacedMedia:
    """A media item with its size chosen, and its place in the prompt."""

    size: Size  # What the encoder scales it to.
    token_indices: Sequence[int]  # Of each embedding, in the engine's sequence.
    report: MediaReport


@dataclass(frozen=True)
class Prompt:
    """The decoder's input, with a placeholder token for each embedding unless the model cross-attends."""

    token_ids: list[int]
    media: list[PlacedMedia] = field(default_factory=list)
    layout: Layout = field(default_factory=Layout)

    def usage(self, prefix_hit: int = 0, completion_tokens: int = 0) -> Usage:
        """`prefix_hit` is counted in the engine's sequence, where cross-attention embeddings fill whole blocks."""
        media_tokens: Counter[Modality] = Counter()
        for item in self.media:
            media_tokens[item.report.modality] += item.report.tokens
        usage = Usage(
            text_tokens=len(self.token_ids) - media_tokens.total(),
            media_tokens=media_tokens,
            cached_tokens=prefix_hit,
            completion_tokens=completion_tokens,
            audio_seconds=sum(item.size.samples for item in self.media) / SAMPLE_RATE,
        )
        if not (cross_len := self.layout.cross_len):
            return usage
        cached = min(prefix_hit, media_tokens.total()) + max(0, prefix_hit - cross_len)
        return replace(usage, text_tokens=len(self.token_ids), cached_tokens=cached)
