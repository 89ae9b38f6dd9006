"""The gateway's own count of what one try of a request has used."""

import dataclasses
import time
from typing import Any

from triptych.v1 import llm_pb2 as pb
from triptych_common.media import TOKEN_MODALITIES
from triptych_common.telemetry.usage import Attempt, Timings, Usage, UsageRecord


class Meter:
    """Counts the tokens in the events of one call or live item, which is all that a lost replica leaves.

    Times are by time.perf_counter, and zero means not yet.
    """

    def __init__(self, attempt: Attempt, model: str, adapter: str = "") -> None:
        self.outcome = "abort"  # Until the call fails.
        self.is_finished = False
        self.attempt = attempt
        self._model = model
        self._adapter = adapter
        self._prompt = pb.PromptUsage()
        self._audio_seconds = 0.0
        self._cached_tokens = 0
        self._completion_tokens = 0
        self._reasoning_tokens: dict[int, int] = {}  # By choice.
        self._can_think = False
        self._started_at = time.perf_counter()
        self._accepted_at = 0.0
        self._first_token_at = 0.0
        self._last_token_at = 0.0

    def of_item(self, usage_id: str, user: str) -> "Meter":
        """A new one, for an item of the live call that this one is for."""
        attempt = dataclasses.replace(self.attempt, usage_id=usage_id, number=1, user=user)
        return Meter(attempt, self._model, self._adapter)

    def count_input(self, usage: pb.Usage, audio_seconds: float) -> None:
        self._prompt = usage.prompt_tokens_details
        self._audio_seconds = audio_seconds
        self._accepted_at = self._accepted_at or time.perf_counter()

    def count(self, event: Any) -> None:
        """Takes a GenerateResponse, a TranscribeResponse, or a TranscribeLiveResponse with text."""
        match event.WhichOneof("event"):
            case "delta":
                delta = event.delta
                self._cached_tokens = delta.cached_tokens
                self._reasoning_tokens[delta.index] = delta.reasoning_tokens
                self._add_tokens(len(delta.token_ids))
            case "segment" if not event.segment.HasField("usage"):  # From an older replica.
                self._add_tokens(len(event.segment.token_ids))
            case "segment" | "partial" as kind:
                usage = getattr(event, kind).usage
                self._cached_tokens = usage.prompt_tokens_details.cached_tokens
                self._add_tokens(usage.completion_tokens - self._completion_tokens)
            case "accepted":
                is_generation = isinstance(event, pb.GenerateResponse)
                self._can_think = is_generation and event.accepted.splits_reasoning
                audio_seconds = event.accepted.audio_seconds if is_generation else event.accepted.duration_s
                self.count_input(event.accepted.usage, audio_seconds)
            case "finished":
                self.is_finished = True

    def record(self) -> UsageRecord:
        """The usage so far. Stages that cannot be seen from outside the replica have a time of zero."""
        now = time.perf_counter()
        media_tokens = {modality: getattr(self._prompt, f"{modality}_tokens") for modality in TOKEN_MODALITIES}
        thought = sum(self._reasoning_tokens.values()) if self._can_think else None
        usage = Usage(
            self._prompt.text_tokens,
            media_tokens,
            self._cached_tokens,
            self._completion_tokens,
            thought,
            audio_seconds=self._audio_seconds,
        )
        timings = Timings(
            preprocess_s=(self._accepted_at or now) - self._started_at,
            decode_s=self._last_token_at - self._first_token_at,
            first_token_s=(self._first_token_at or now) - self._started_at,
            total_s=now - self._started_at,
        )
        return UsageRecord(self.attempt, "gateway", self._model, self.outcome, usage, timings, self._adapter)

    def _add_tokens(self, count: int) -> None:
        self._completion_tokens += count
        self._last_token_at = time.perf_counter()
        self._first_token_at = self._first_token_at or self._last_token_at
