"""A transcription's path through a model that also chats."""

import asyncio
import contextlib
import dataclasses
from collections import Counter
from collections.abc import AsyncGenerator

from triptych_common.errors import Unsupported
from triptych_common.media import SAMPLE_RATE, Modality, Size
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.encoder.session import MediaSession
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.inputs.prompt import PlacedMedia, Prompt
from triptych_llm.request import SpeechRequest, Stopping
from triptych_llm.serving.seeds import SeedSource
from triptych_llm.serving.served_model import ChatConfig, ServedModel
from triptych_llm.serving.speech.chat.formats import format_class
from triptych_llm.serving.speech.chat.window_length import LEAST_WINDOW_S, WindowCost, most_text_tokens
from triptych_llm.serving.speech.chat.window_reader import WindowReader
from triptych_llm.serving.speech.events import PartialText, Segment, SpeechEvent, Started, Transcript
from triptych_llm.serving.speech.languages import read_language
from triptych_llm.serving.speech.timeline import Timeline, check_budget
from triptych_llm.serving.speech.words import estimated_words, speech_of
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import MediaReport, Usage
from triptych_llm.worker.sampler import SamplerConfig

_SHORT_WINDOW_S = 30
_UNSPACED_LANGUAGES = ("zh", "yue", "ja")

_Frame = tuple[list[int], list[int]]  # The tokens before a window's embeddings, and after.


class ChatTranscriber:
    """Answers Transcribe with a chat model. Such a model gives no times, so each window is one segment."""

    def __init__(
        self, model: ServedModel, chat: ChatConfig, format_name: str, engine: AsyncEngine, encoders: EncoderClient
    ) -> None:
        """`format_name` is the family's `transcription`."""
        assert model.processor
        self._processor = model.processor
        self._tokenizer = model.tokenizer
        self._limits = model.limits
        self._eos_token_ids = chat.eos_token_ids
        self._engine = engine
        self._encoders = encoders
        self._seeds = SeedSource(model.seed)
        self._format = format_class(format_name)(model.tokenizer)
        self._placeholder_id = model.tokenizer.encode(model.processor.placeholders[Modality.AUDIO])[0]
        lead_end = model.tokenizer.encode(self._format.lead_end)
        self._lead_end_id = lead_end[0] if len(lead_end) == 1 else None

    async def transcribe(self, request: SpeechRequest, stats: RequestStats) -> AsyncGenerator[SpeechEvent, None]:
        """The request's events. Each window is heard alone, and has its own language unless one is given."""
        if request.word_times == "aligned":
            raise Unsupported("Only Whisper gives the times of words.", "timestamp_granularities")
        request = dataclasses.replace(request, language=read_language(request.known_language, self._format.languages))
        frame = await asyncio.to_thread(self._frame, request)
        frame_tokens = sum(map(len, frame))
        most_s = self._longest_window_s(request, frame_tokens)
        text = ""
        spoken = Counter[str]()  # Tokens, by language.
        is_truncated = False
        salt = request.cache_salt
        with MediaSession(
            self._encoders, [request.audio], stats.request_id, salt, stats, request.lora.adapter
        ) as media:
            (recording,) = await media.describe()
            timeline = Timeline(recording)
            windows = timeline.cut_at_pauses(most_s * SAMPLE_RATE)
            audio_tokens = sum(self._audio_tokens(len(window)) for window in windows)
            check_budget(audio_tokens, self._limits.max_mm_tokens)
            duration_s = recording.size.samples / SAMPLE_RATE
            stats.accept(Usage(len(windows) * frame_tokens, {Modality.AUDIO: audio_tokens}, audio_seconds=duration_s))
            yield Started(stats.usage, duration_s, most_s)
            for window in windows:
                if not (sound := timeline.sound_in(window)):
                    continue
                reader = WindowReader(self._lead_end_id, expects_lead=not request.language)
                if request.said and not text:
                    reader.begin_with(request.said, self._tokenizer.encode(self._tokenizer.escape_data(request.said)))
                start = len(text)
                async with contextlib.aclosing(self._hear(request, frame, window, reader, media, stats)) as pieces:
                    async for piece in pieces:
                        language = request.language or self._format.language_in(reader.lead)
                        if len(text) == start and text[-1:].strip() and language not in _UNSPACED_LANGUAGES:
                            piece = " " + piece
                        text += piece
                        if request.partial_text:
                            yield PartialText(piece, stats.usage)
                is_truncated |= reader.is_truncated
                if reader.text:
                    spoken[language] += len(reader.token_ids)
                    speech = speech_of(text[start:], sound, timeline)
                    yield Segment(
                        speech[0].start / SAMPLE_RATE,
                        speech[-1].stop / SAMPLE_RATE,
                        text[start:],
                        reader.token_ids,
                        window.start / SAMPLE_RATE,
                        reader.scores(request.sampling.temperature),
                        stats.usage,
                        language,
                        estimated_words(text[start:], speech, timeline) if request.word_times else (),
                    )
        language = max(filter(None, spoken), key=spoken.__getitem__, default=request.language)
        timings = stats.close("length" if is_truncated else "stop")
        yield Transcript(text.strip(), language, stats.usage, timings, is_truncated)

    def _frame(self, request: SpeechRequest) -> _Frame:
        if self._tokenizer.surely_exceeds(request.hotwords + request.prompt, most := self._limits.max_model_len):
            raise self._limits.too_long(f"more than {most} tokens", "prompt")
        return self._format.prompt(request)

    def _audio_tokens(self, samples: int) -> int:
        return self._processor.num_tokens(Size(samples=samples))

    def _longest_window_s(self, request: SpeechRequest, frame_tokens: int) -> int:
        cost = WindowCost(self._processor, frame_tokens)
        most_s = _SHORT_WINDOW_S if request.short_segments else self._format.max_window_s
        if not (seconds := cost.longest_s(most_s, self._limits.max_model_len)):
            needed = cost.num_tokens(LEAST_WINDOW_S)
            length = f"{frame_tokens} tokens of text, and with {LEAST_WINDOW_S} s of speech it needs {needed}"
            raise self._limits.too_long(length, "prompt" if request.prompt else "file")
        return seconds

    async def _hear(
        self,
        request: SpeechRequest,
        frame: _Frame,
        window: range,
        reader: WindowReader,
        media: MediaSession,
        stats: RequestStats,
    ) -> AsyncGenerator[str, None]:
        """The pieces of one window's text. It counts every token that is generated, as Generate does."""
        num_said = len(reader.token_ids)
        prompt = self._prompt((frame[0], frame[1] + reader.token_ids), window)
        sequence = self._sequence(request, prompt, max(1, most_text_tokens(len(window)) - num_said), media)
        before = stats.usage

        def count(num_tokens: int) -> None:
            cached = before.cached_tokens + (sequence.num_cached_tokens or 0)
            stats.update(dataclasses.replace(before.with_more(num_tokens), cached_tokens=cached))

        try:
            async with self._engine.generate(sequence, media, stats) as batches:
                async for tokens in batches:
                    piece = reader.add(tokens)
                    count(len(reader.token_ids))
                    if piece:
                        yield piece
        finally:
            count(num_said + sequence.num_output_tokens)
            if request.audio.is_transient:
                self._engine.forget(sequence)

    def _prompt(self, frame: _Frame, window: range) -> Prompt:
        before, after = frame
        size = Size(samples=len(window), first_sample=window.start)
        count = self._processor.num_tokens(size)
        report = MediaReport(Modality.AUDIO, count, size, downsized=False)
        placed = PlacedMedia(size, range(len(before), len(before) + count), report)
        return Prompt([*before, *[self._placeholder_id] * count, *after], [placed])

    def _sequence(self, request: SpeechRequest, prompt: Prompt, max_tokens: int, media: MediaSession) -> SequenceState:
        items = media.place(prompt.media)
        seeded = self._seeds.seeded(request.sampling, prompt.token_ids, items, request.tenant)
        return SequenceState(
            prompt.token_ids,
            items,
            prompt.layout,
            SamplerConfig(seeded, top_logprobs=0),
            Detokenizer(self._tokenizer, ()),
            StopChecker(Stopping(), self._eos_token_ids, max_tokens),
            request.cache_salt,
            request.lora.number,
            request.tenant,
        )
