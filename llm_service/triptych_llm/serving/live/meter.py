"""Counts a live item as a file of its length, and holds it to a file's limits."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from triptych_common.errors import TooLarge
from triptych_common.media import SAMPLE_RATE, Modality, Size
from triptych_llm.serving.live.audio import AudioFormat
from triptych_llm.serving.live.host import Transcribe
from triptych_llm.serving.live.options import LiveOptions
from triptych_llm.serving.served_model import ServedModel
from triptych_llm.serving.speech.events import Started
from triptych_llm.serving.speech.formats import format_class
from triptych_llm.serving.speech.timeline import check_budget
from triptych_llm.serving.speech.window_length import WindowCost
from triptych_llm.usage import Usage

_TRIAL_S = 0.1
_SHORT_SEGMENT_S = 30


class ItemLimits(NamedTuple):
    """The most audio in one item."""

    size_bytes: int
    duration_s: float


@dataclass(frozen=True)
class Meter:
    """The usage of the items that have one set of options. It needs only their lengths, since their audio goes."""

    model: ServedModel
    format: AudioFormat
    text_tokens: int  # Of one prompt.
    prompt_s: int | None  # The most audio in one prompt of a model that also chats. Whisper's prompt counts once.
    limits: Callable[[], ItemLimits]

    @classmethod
    async def of(
        cls,
        model: ServedModel,
        format_name: str | None,
        options: LiveOptions,
        transcribe: Transcribe,
        limits: Callable[[], ItemLimits],
    ) -> "Meter":
        """Has a moment of silence counted, so it raises what any file with these options would get.

        `format_name` is the family's `transcription`.
        """
        silence = bytes(options.format.size_bytes(_TRIAL_S))
        async with contextlib.aclosing(transcribe(options.request_for(silence))) as events:
            started = await anext(events)
        assert isinstance(started, Started) and model.processor
        text_tokens = started.usage.text_tokens
        prompt_s = None
        if format_name:
            most_s = _SHORT_SEGMENT_S if options.request.short_segments else format_class(format_name).max_window_s
            prompt_s = WindowCost(model.processor, text_tokens).longest_s(most_s, model.limits.max_model_len)
        return cls(model, options.format, text_tokens, prompt_s, limits)

    def usage(self, size_bytes: int, text: str = "") -> Usage:
        """That of so much audio, with this transcript."""
        assert self.model.processor
        samples = math.ceil(size_bytes // self.format.sample_bytes * (SAMPLE_RATE / self.format.rate))
        most = self.prompt_s * SAMPLE_RATE if self.prompt_s else samples
        prompts = [Size(samples=min(most, samples - start)) for start in range(0, samples, most)]
        tokenizer = self.model.tokenizer
        return Usage(
            len(prompts) * self.text_tokens,
            {Modality.AUDIO: sum(map(self.model.processor.num_tokens, prompts))},
            completion_tokens=len(tokenizer.encode(tokenizer.escape(text))) if text else 0,
            audio_seconds=samples / SAMPLE_RATE,
        )

    def check(self, size_bytes: int) -> None:
        """Raises the RequestError that a file with so much audio would get."""
        most = self.limits()
        if size_bytes > most.size_bytes:
            raise TooLarge(f"The item's audio is over {most.size_bytes:,} bytes (--max-request-size).", "file")
        if self.format.duration_s(size_bytes) > most.duration_s:
            raise TooLarge(f"The item lasts over {most.duration_s:g} s (--max-media-duration).", "file")
        if (max_mm_tokens := self.model.limits.max_mm_tokens) is not None:
            check_budget(self.usage(size_bytes).encoder_tokens, max_mm_tokens)
