"""A transcription's path through Whisper."""

import asyncio
import contextlib
import dataclasses
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from triptych_common.media import SAMPLE_RATE, Modality, Size
from triptych_common.models.families.audio import WINDOW_POSITIONS, WINDOW_SAMPLES
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.encoder.session import MediaSession
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.request import SpeechRequest
from triptych_llm.serving.seeds import SeedSource
from triptych_llm.serving.served_model import ServedModel
from triptych_llm.serving.speech.events import SpeechEvent, Started, Transcript
from triptych_llm.serving.speech.timeline import Timeline, check_budget
from triptych_llm.serving.speech.whisper.hints import hint_tokens, text_tokens
from triptych_llm.serving.speech.whisper.in_order import hear_in_order
from triptych_llm.serving.speech.whisper.language_tracking import LanguageHistory
from triptych_llm.serving.speech.whisper.passage_listener import Heard, PassageListener
from triptych_llm.serving.speech.whisper.passages import Passage, cut_passages
from triptych_llm.serving.speech.whisper.vocabulary import SpeechVocabulary
from triptych_llm.serving.speech.whisper.window_run import Job
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import Usage

_MOST_AT_ONCE = 8  # Passages of one recording. Beyond that, a step's time goes to their own keys and values.


class Transcriber:
    """Answers Transcribe with Whisper. Load decides how many passages are heard at once, but never what is heard."""

    def __init__(
        self, model: ServedModel, vocabulary: SpeechVocabulary, engine: AsyncEngine, encoders: EncoderClient
    ) -> None:
        self._model = model
        self._limits = limits = model.limits
        self._vocabulary = vocabulary
        self._encoders = encoders
        self._engine = engine
        self._seeds = SeedSource(model.seed)
        window_slots = limits.cross_slots(WINDOW_POSITIONS) + limits.max_model_len
        self._num_places = min(engine.config.num_places, limits.kv_tokens // window_slots)
        self._num_open = 0

    async def transcribe(self, request: SpeechRequest, stats: RequestStats) -> AsyncGenerator[SpeechEvent, None]:
        """The request's events. Closing the generator, or cancelling its reader, stops the work in both services."""
        language = self._vocabulary.language_code(request.known_language)
        request = dataclasses.replace(request, language=language)
        most_hint_tokens = self._limits.max_model_len // 2 - 1
        hint = await asyncio.to_thread(hint_tokens, request, self._model.tokenizer, most_hint_tokens)
        texts = []
        spoken = Counter[str]()  # Tokens, by language.
        media = MediaSession(
            self._encoders, [request.audio], stats.request_id, request.cache_salt, stats, request.lora.adapter
        )
        with media, contextlib.ExitStack() as cleanup:
            (recording,) = await media.describe()
            audio_tokens = self._audio_tokens(recording.size)
            duration_s = recording.size.samples / SAMPLE_RATE
            stats.accept(Usage(len(hint), {Modality.AUDIO: audio_tokens}, audio_seconds=duration_s))
            yield Started(stats.usage, duration_s)
            timeline = Timeline(recording)
            job = Job(
                self._model, self._vocabulary, self._engine, self._seeds, request, media, timeline, stats, cleanup
            )
            async with contextlib.aclosing(self._hear_recording(job, hint)) as segments:
                async for heard in segments:
                    texts.append(heard.text)
                    spoken[heard.attempt.language] += len(heard.tokens)
                    stats.update(stats.usage.with_more(len(heard.tokens)))
                    yield heard.segment(stats.usage)
        language = max(spoken, key=spoken.__getitem__, default=language)
        yield Transcript("".join(texts).strip(), language, stats.usage, stats.close("stop"))

    async def _hear_recording(self, job: Job, hint: Sequence[int]) -> AsyncGenerator[Heard, None]:
        """Passages are heard one by one up to the first words, which so come soon."""
        history = LanguageHistory(job.request.usual_language)
        said = text_tokens(job.request.said.lstrip(), self._model.tokenizer)
        has_words = False

        def hear(passage: Passage) -> AsyncIterator[Heard]:
            nonlocal said
            listener = PassageListener(job, history, hint, said)
            said = []
            return listener.listen(passage)

        heard = hear_in_order(cut_passages(job.timeline), hear, lambda: self._fair_share() if has_words else 1)
        self._num_open += 1
        try:
            async with contextlib.aclosing(heard):
                async for segment in heard:
                    has_words = True
                    yield segment
        finally:
            self._num_open -= 1

    def _fair_share(self) -> int:
        """The open recordings share half of the engine's places, so that a newcomer finds one at once."""
        return min(_MOST_AT_ONCE, self._num_places // 2 // self._num_open)

    def _audio_tokens(self, size: Size) -> int:
        tokens = -(-size.samples // WINDOW_SAMPLES) * WINDOW_POSITIONS
        check_budget(tokens, self._limits.max_mm_tokens)
        return tokens
