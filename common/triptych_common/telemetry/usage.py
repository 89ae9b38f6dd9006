"""A request's tokens and timings, and its line in the usage log."""

import json
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from triptych_common.media import TOKEN_MODALITIES, Modality
from triptych_common.telemetry import tracing

MAX_USER_CHARS = 256
"""A longer `user` is cut to this. It is only a label, so it never fails a request."""


class PredictionUsage(NamedTuple):
    """What became of the tokens of a request's prediction, summed over its choices."""

    accepted_tokens: int = 0
    rejected_tokens: int = 0


@dataclass(frozen=True)
class Usage:
    """A request's token counts."""

    text_tokens: int = 0
    media_tokens: Mapping[Modality, int] = field(default_factory=dict)
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int | None = None  # They are among the completion's. None unless the model can think.
    prediction: PredictionUsage | None = None
    audio_seconds: float = 0.0  # Of the prompt's recordings. Only the usage log shows it.

    @property
    def encoder_tokens(self) -> int:
        return sum(self.media_tokens.values())

    @property
    def prompt_tokens(self) -> int:
        return self.text_tokens + self.encoder_tokens

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def with_more(self, completion_tokens: int, reasoning_tokens: int = 0) -> "Usage":
        """It runs for every token, and `dataclasses.replace` takes twice as long."""
        generated = self.completion_tokens + completion_tokens
        thought = None if self.reasoning_tokens is None else self.reasoning_tokens + reasoning_tokens
        return Usage(
            self.text_tokens,
            self.media_tokens,
            self.cached_tokens,
            generated,
            thought,
            self.prediction,
            self.audio_seconds,
        )

    def with_predicted(self, accepted_tokens: int, rejected_tokens: int) -> "Usage":
        """With so many more of a prediction's tokens."""
        accepted, rejected = self.prediction or PredictionUsage()
        return replace(self, prediction=PredictionUsage(accepted + accepted_tokens, rejected + rejected_tokens))

    def as_dict(self) -> dict[str, Any]:
        """The counts, in the shape that every path shows."""
        media = {f"{modality}_tokens": self.media_tokens.get(modality, 0) for modality in TOKEN_MODALITIES}
        totals = {"encoder_tokens": self.encoder_tokens, "cached_tokens": self.cached_tokens}
        counts: dict[str, Any] = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.total_tokens,
            "prompt_tokens_details": {"text_tokens": self.text_tokens} | media | totals,
        }
        if self.reasoning_tokens is not None:
            counts["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        if self.prediction:
            counts["completion_tokens_details"] = {
                "reasoning_tokens": self.reasoning_tokens or 0,
                "accepted_prediction_tokens": self.prediction.accepted_tokens,
                "rejected_prediction_tokens": self.prediction.rejected_tokens,
            }
        return counts


@dataclass(frozen=True)
class Timings:
    """Where a request's time went."""

    preprocess_s: float = 0.0
    encode_s: float = 0.0
    queue_s: float = 0.0
    prefill_s: float = 0.0
    decode_s: float = 0.0
    first_token_s: float = 0.0
    total_s: float = 0.0

    def as_ms(self) -> dict[str, float]:
        return {name.removesuffix("_s") + "_ms": seconds * 1e3 for name, seconds in asdict(self).items()}


@dataclass(frozen=True)
class Attempt:
    """One try of a request, as the usage log names it."""

    call: str  # "Generate" or "Transcribe".
    request_id: str  # The caller may have chosen it, so it need not be unique.
    usage_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # Shared only by the tries of one request.
    number: int = 1
    tenant: str = ""
    user: str = ""  # The tenant's own name for its end user.


@dataclass(frozen=True)
class UsageRecord:
    """How one try of a request ended, and what it used."""

    attempt: Attempt
    source: Literal["llm", "gateway"]
    model: str  # Empty if the request reached none.
    outcome: str
    usage: Usage
    timings: Timings
    adapter: str = ""  # The same as `model`, if that is an adapter.

    def as_line(self) -> str:
        """Its JSON, with the current time and trace. Users store these lines, so no field ever changes or goes."""
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": self.attempt.request_id,
            "trace_id": tracing.trace_id(),
            "model": self.model,
            "call": self.attempt.call,
            "outcome": self.outcome,
            "usage": self.usage.as_dict(),
            "timings": {name: round(ms, 3) for name, ms in self.timings.as_ms().items()},
            "id": self.attempt.usage_id,
            "attempt": self.attempt.number,
            "source": self.source,
            "tenant": self.attempt.tenant,
            "user": self.attempt.user,
            "audio_seconds": round(self.usage.audio_seconds, 3),
        }
        return json.dumps(fields | {"adapter": self.adapter} if self.adapter else fields)
