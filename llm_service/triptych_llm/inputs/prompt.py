"""A prompt that is ready for the engine, and the limits that it must keep."""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from triptych_common.media import Modality, Size
from triptych_common.settings import LlmSettings
from triptych_llm.inputs.layout import Layout
from triptych_llm.models.base import Shape
from triptych_llm.usage import MediaReport, Usage


@dataclass(frozen=True)
class PromptLimits:
    max_model_len: int
    kv_tokens: int
    block_size: int
    packing: int  # Cross-attention rows in the KV place of one token.
    min_output_tokens: int
    max_mm_tokens: int | None
    max_items: Mapping[str, int]

    @classmethod
    def of(cls, settings: LlmSettings, shape: Shape, max_model_len: int, kv_tokens: int) -> "PromptLimits":
        media = settings.min_output_tokens, settings.max_mm_tokens, settings.limit_mm_per_prompt or {}
        return cls(max_model_len, kv_tokens, settings.block_size, shape.packing, *media)

    def cross_len(self, rows: int) -> int:
        """Filled up to whole blocks."""
        return rows + -rows % (self.block_size * self.packing)

    def context(self, cross_rows: int) -> int:
        """The most tokens in a sequence. Cross-attention rows are not among them, but share the KV cache."""
        return min(self.max_model_len, self.kv_tokens - self.cross_len(cross_rows) // self.packing)


@dataclass(frozen=True)
class PlacedMedia:
    size: Size  # What the encoder scales it to.
    places: Sequence[int]  # Of each stored row, in the engine's sequence.
    report: MediaReport


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]  # The decoder's.
    media: list[PlacedMedia] = field(default_factory=list)
    layout: Layout = field(default_factory=Layout)

    def usage(self, cached_places: int = 0, completion_tokens: int = 0) -> Usage:
        """`cached_places` is the prefix hit in the engine's sequence, of which padding is not counted."""
        by_modality: Counter[Modality] = Counter()
        for item in self.media:
            by_modality[item.report.modality] += item.report.tokens
        if not (cross_len := self.layout.cross_len):
            return Usage(len(self.tokens) - by_modality.total(), by_modality, cached_places, completion_tokens)
        rows = sum(min(item.report.tokens, bisect.bisect_left(item.places, cached_places)) for item in self.media)
        return Usage(len(self.tokens), by_modality, rows + max(0, cached_places - cross_len), completion_tokens)
