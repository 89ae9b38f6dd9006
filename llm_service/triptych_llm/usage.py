"""What a request cost. Every path reports these records, and nothing else counts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from triptych_common.media import Modality, Size

CacheOutcome = Literal["miss", "embedding", "kv"]


@dataclass(frozen=True)
class Usage:
    """A request's token counts."""

    text_tokens: int = 0
    media_tokens: Mapping[Modality, int] = field(default_factory=dict)
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def encoder_tokens(self) -> int:
        return sum(self.media_tokens.values())

    @property
    def prompt_tokens(self) -> int:
        return self.text_tokens + self.encoder_tokens

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def with_more(self, completion_tokens: int) -> "Usage":
        return replace(self, completion_tokens=self.completion_tokens + completion_tokens)

    def as_dict(self) -> dict[str, Any]:
        """The counts, in the shape that every path shows."""
        media = {f"{modality}_tokens": self.media_tokens.get(modality, 0) for modality in Modality}
        totals = {"encoder_tokens": self.encoder_tokens, "cached_tokens": self.cached_tokens}
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.total_tokens,
            "prompt_tokens_details": {"text_tokens": self.text_tokens} | media | totals,
        }


@dataclass(frozen=True)
class MediaReport:
    """What became of one media item."""

    modality: Modality
    tokens: int  # Those that are billed.
    num_embeddings: int  # Those, and any padding that is stored with them.
    canvas: Size  # What the encoder saw.
    downsized: bool
    cache: CacheOutcome | None = None


@dataclass(frozen=True)
class Timings:
    """Where a request's time went."""

    preprocess_s: float
    encode_s: float
    queue_s: float
    prefill_s: float
    decode_s: float
    first_token_s: float
    total_s: float

    def as_ms(self) -> dict[str, float]:
        return {name.removesuffix("_s") + "_ms": seconds * 1e3 for name, seconds in asdict(self).items()}
