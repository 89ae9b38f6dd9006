"""Counts a live item as a file of its length, and holds it to a file's limits."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from triptych_common.errors import TooLarge
from triptych_common.media import SAMPLE_RATE, Modality, Size, resampled_length
from triptych_llm.serving.live.audio import AudioFormat
from triptych_llm.serving.live.host import Transcribe
from triptych_llm.serving.live.options import LiveOptions
from triptych_llm.serving.served_model import ServedModel
from triptych_llm.serving.speech.chat.window_length import most_text_tokens
from triptych_llm.serving.speech.events import Started
from triptych_llm.serving.speech.timeline import check_budget
from triptych_llm.usage import Usage

_TRIAL_S = 0.1
_SPARE_TOKENS = 16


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
    prompt_s: int | None  # As in Started.
    limits: Callable[[], ItemLimits]

    @classmethod
    async def of(
        cls, model: ServedModel, options: LiveOptions, transcribe: Transcribe, limits: Callable[[], ItemLimits]
    ) -> "Meter":
        """Has a moment of silence counted, so it raises what any file with these options would get."""
        silence = bytes(options.format.size_bytes(_TRIAL_S))
        async with contextlib.aclosing(transcribe(options.request_for(silence))) as events:
            started = await anext(events)
        assert isinstance(started, Started)
        return cls(model, options.format, started.usage.text_tokens, started.prompt_s, limits)

    def num_tokens(self, text: str) -> int:
        tokenizer = self.model.tokenizer
        return len(tokenizer.encode(tokenizer.escape(text))) if text else 0

    def fits_in_prompt(self, said: str, window_s: int) -> bool:
        """Whether a pass can be made to begin with this. Only a model that loops writes more."""
        most = min(most_text_tokens(window_s * SAMPLE_RATE), self.model.limits.max_model_len - _SPARE_TOKENS)
        return self.num_tokens(said) < most

    def usage(self, size_bytes: int, text: str = "") -> Usage:
        """That of so much audio, with this transcript."""
        assert self.model.processor
        samples = resampled_length(size_bytes // self.format.sample_bytes, self.format.rate)
        most = self.prompt_s * SAMPLE_RATE if self.prompt_s else samples
        prompts = [Size(samples=min(most, samples - start)) for start in range(0, samples, most)]
        return Usage(
            len(prompts) * self.text_tokens,
            {Modality.AUDIO: sum(map(self.model.processor.num_tokens, prompts))},
            completion_tokens=self.num_tokens(text),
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
