"""A transcription's path through Whisper."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple

from triptych_common.media import SAMPLE_RATE, Modality, Size
from triptych_common.models.families.audio import WINDOW_POSITIONS, WINDOW_SAMPLES
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.encoder.session import MediaSession
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.request import SpeechRequest
from triptych_llm.serving.served_model import ServedModel
from triptych_llm.serving.speech.events import Segment, SpeechEvent, Started, Transcript
from triptych_llm.serving.speech.in_order import hear_in_order
from triptych_llm.serving.speech.passages import Passage, cut_passages
from triptych_llm.serving.speech.timeline import Timeline, check_budget
from triptych_llm.serving.speech.timestamps import Span
from triptych_llm.serving.speech.vocabulary import SpeechVocabulary
from triptych_llm.serving.speech.window_decoder import Attempt, WindowDecoder, WindowJob
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import Usage

_MOST_AT_ONCE = 8  # Passages of one recording. Beyond that, a step's time goes to their own keys and values.


class _Heard(NamedTuple):
    """A segment that stands, and the decoding that gave it."""

    span: Span
    text: str
    window: range
    attempt: Attempt


class Transcriber:
    """Answers Transcribe with Whisper. Load decides how many passages are heard at once, but never what is heard."""

    def __init__(
        self, model: ServedModel, vocabulary: SpeechVocabulary, engine: AsyncEngine, encoders: EncoderClient
    ) -> None:
        self._tokenizer = model.tokenizer
        self._limits = limits = model.limits
        self._vocabulary = vocabulary
        self._encoders = encoders
        self._decoder = WindowDecoder(model, vocabulary, engine)
        window_slots = limits.cross_slots(WINDOW_POSITIONS) + limits.max_model_len
        self._num_places = min(engine.config.num_places, limits.kv_tokens // window_slots)
        self._num_open = 0

    async def transcribe(self, request: SpeechRequest, stats: RequestStats) -> AsyncGenerator[SpeechEvent, None]:
        """The request's events. Closing the generator, or cancelling its reader, stops the work in both services."""
        request = dataclasses.replace(request, language=self._vocabulary.language_code(request.language))
        if request.said:
            request = dataclasses.replace(request, language=request.language or request.usual_language)
        hint = await asyncio.to_thread(self._hint, request.prompt)
        texts = []
        language = request.language
        salt = request.cache_salt
        with MediaSession(
            self._encoders, [request.audio], stats.request_id, salt, stats, request.lora.adapter
        ) as media:
            (recording,) = await media.describe()
            audio_tokens = self._audio_tokens(recording.size)
            duration_s = recording.size.samples / SAMPLE_RATE
            stats.accept(Usage(len(hint), {Modality.AUDIO: audio_tokens}, audio_seconds=duration_s))
            yield Started(stats.usage, duration_s)
            job = WindowJob(request, hint, media, stats)
            async with contextlib.aclosing(self._hear_recording(job, Timeline(recording))) as segments:
                async for span, text, window, attempt in segments:
                    texts.append(text)
                    language = attempt.language
                    stats.update(stats.usage.with_more(len(span.tokens)))
                    seconds = span.start / SAMPLE_RATE, span.end / SAMPLE_RATE
                    yield Segment(*seconds, text, span.tokens, window.start / SAMPLE_RATE, attempt, stats.usage)
        yield Transcript("".join(texts).strip(), language, stats.usage, stats.close("stop"))

    async def _hear_recording(self, job: WindowJob, timeline: Timeline) -> AsyncGenerator[_Heard, None]:
        """Passages are heard one by one up to the first words, which so come soon, and decide the language."""
        has_words = False
        heard = hear_in_order(
            cut_passages(timeline),
            lambda passage: self._hear_passage(job, passage),
            lambda: self._fair_share() if has_words else 1,
        )
        self._num_open += 1
        try:
            async with contextlib.aclosing(heard):
                async for segment in heard:
                    has_words = True
                    job = job.in_language(segment.attempt.language)
                    yield segment
        finally:
            self._num_open -= 1

    async def _hear_passage(self, job: WindowJob, passage: Passage) -> AsyncIterator[_Heard]:
        request = job.request
        said = self._tokenizer.encode(self._tokenizer.escape(" " + request.said.lstrip())) if request.said else []
        while window := passage.window:
            if said and passage.is_first:
                window, said = window._replace(said=said), []
            if request.is_unfinished:
                window = passage.window = window._replace(unsaid_before=0)
            attempt = await self._decoder.decode(job, window)
            tokens = () if attempt.is_silence(window) else attempt.tokens
            for span in passage.settle(tokens, self._vocabulary.first_timestamp):
                if (text := self._tokenizer.decode(span.tokens)).strip():
                    job = job.in_language(attempt.language)
                    yield _Heard(span, text, window.samples, attempt)

    def _fair_share(self) -> int:
        """The open recordings share half of the engine's places, so that a newcomer finds one at once."""
        return min(_MOST_AT_ONCE, self._num_places // 2 // self._num_open)

    def _hint(self, prompt: str) -> list[int]:
        """The end of the caller's prompt, which may take half the context."""
        most = self._limits.max_model_len // 2 - 1
        tokenizer = self._tokenizer
        text = prompt.strip()[-most * tokenizer.longest_token :]
        return tokenizer.encode(tokenizer.escape(" " + text))[-most:] if text else []

    def _audio_tokens(self, size: Size) -> int:
        tokens = -(-size.samples // WINDOW_SAMPLES) * WINDOW_POSITIONS
        check_budget(tokens, self._limits.max_mm_tokens)
        return tokens
