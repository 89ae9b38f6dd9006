"""A transcription's path through Whisper."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from triptych_common.media import SAMPLE_RATE, Modality, Size
from triptych_common.models.families.audio import WINDOW_POSITIONS, WINDOW_SAMPLES
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.encoder.session import MediaSession
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.inputs.prompt import PlacedMedia, Prompt
from triptych_llm.request import SamplingParams, SpeechRequest, Stopping
from triptych_llm.serving.seeds import SeedSource
from triptych_llm.serving.served_model import ServedModel
from triptych_llm.serving.speech.events import Scores, Segment, SpeechEvent, Started, Transcript, compression_ratio
from triptych_llm.serving.speech.logits_processor import WhisperLogitsProcessor
from triptych_llm.serving.speech.vocabulary import SpeechVocabulary
from triptych_llm.serving.speech.windows import Timeline, check_budget, fastest_pace
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import MediaReport, Usage
from triptych_llm.worker.layout import CrossView
from triptych_llm.worker.sampler import SamplerConfig

# The thresholds of Whisper's paper.
_FALLBACK_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_REPETITIVE_RATIO = 2.4
_UNLIKELY_LOGPROB = -1.0
_NO_SPEECH_PROB = 0.6
# A refrain compresses well too, and sampling would garble it. A loop compresses far better, or outruns any speaker.
_LOOP_RATIO = 4.0
_LOOP_TOKENS_PER_S = 10
_FALLBACK_MIN_P = 0.1


@dataclass(frozen=True)
class Attempt(Scores):
    """One decoding of a window, with the measures by which it is judged."""

    language: str
    tokens: Sequence[int]
    pace: float  # Of its fastest segment, in tokens a second.

    def is_silence(self, is_noise: bool) -> bool:
        """Whether nobody speaks. In steady noise the model invents likely words, so there they prove nothing."""
        return self.no_speech_prob > _NO_SPEECH_PROB and (is_noise or self.avg_logprob < _UNLIKELY_LOGPROB)

    @property
    def is_loop(self) -> bool:
        return self.compression_ratio > (_REPETITIVE_RATIO if self.pace > _LOOP_TOKENS_PER_S else _LOOP_RATIO)


class Transcriber:
    """Answers Transcribe with Whisper."""

    def __init__(
        self, model: ServedModel, vocabulary: SpeechVocabulary, engine: AsyncEngine, encoders: EncoderClient
    ) -> None:
        self._tokenizer = model.tokenizer
        self._limits = model.limits
        self._vocabulary = vocabulary
        self._engine = engine
        self._encoders = encoders
        self._seeds = SeedSource(model.seed)

    async def transcribe(self, request: SpeechRequest, stats: RequestStats) -> AsyncGenerator[SpeechEvent, None]:
        """The request's events. A window is not told the text before it, which would let one mistake repeat."""
        request = dataclasses.replace(request, language=self._vocabulary.language_code(request.language))
        hint = await asyncio.to_thread(self._hint, request.prompt)
        texts = []
        salt = request.cache_salt
        with MediaSession(
            self._encoders, [request.audio], stats.request_id, salt, stats, request.lora.adapter
        ) as media:
            (recording,) = await media.describe()
            stats.accept(Usage(len(hint), {Modality.AUDIO: self._audio_tokens(recording.size)}))
            yield Started(stats.usage, recording.size.samples / SAMPLE_RATE)
            timeline = Timeline(recording)
            position = 0
            while window := timeline.window(position):
                is_noise = timeline.is_noise(window)
                attempt = await self._best_attempt(request, self._prompt(hint, window), is_noise, media, stats)
                heard = () if attempt.is_silence(is_noise) else attempt.tokens
                spans, position = timeline.settle(window, heard, self._vocabulary.first_timestamp)
                for start, end, tokens in spans:
                    if (text := self._tokenizer.decode(tokens)).strip():
                        texts.append(text)
                        request = dataclasses.replace(request, language=attempt.language)
                        stats.update(stats.usage.with_more(len(tokens)))
                        seconds = start / SAMPLE_RATE, end / SAMPLE_RATE
                        yield Segment(*seconds, text, tokens, window.start / SAMPLE_RATE, attempt, stats.usage)
        yield Transcript("".join(texts).strip(), request.language, stats.usage, stats.close("stop"))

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

    def _prompt(self, hint: list[int], window: range) -> Prompt:
        size = Size(samples=len(window), first_sample=window.start)
        embeddings = range(WINDOW_POSITIONS)
        report = MediaReport(Modality.AUDIO, WINDOW_POSITIONS, size, downsized=False)
        tokens = [self._vocabulary.previous, *hint, self._vocabulary.start] if hint else [self._vocabulary.start]
        layout = self._limits.cross_layout(WINDOW_POSITIONS, [CrossView(0, embeddings)])
        return Prompt(tokens, [PlacedMedia(size, embeddings, report)], layout)

    async def _best_attempt(
        self, request: SpeechRequest, prompt: Prompt, is_noise: bool, media: MediaSession, stats: RequestStats
    ) -> Attempt:
        """The first good attempt, or else the best. Later ones find the window's embeddings in the prefix cache."""
        asked = request.sampling
        if asked.temperature:
            return await self._attempt(request, prompt, asked, media, stats)
        attempts = []
        min_p = max(asked.min_p, _FALLBACK_MIN_P)
        for seed, temperature in enumerate(_FALLBACK_TEMPERATURES, asked.seed or 0):
            sampling = dataclasses.replace(asked, temperature=temperature, min_p=min_p, seed=seed)
            attempts.append(attempt := await self._attempt(request, prompt, sampling, media, stats))
            if attempt.is_silence(is_noise) or (attempt.avg_logprob >= _UNLIKELY_LOGPROB and not attempt.is_loop):
                return attempt
        return max(attempts, key=lambda each: (not each.is_loop, each.avg_logprob))

    async def _attempt(
        self, request: SpeechRequest, prompt: Prompt, sampling: SamplingParams, media: MediaSession, stats: RequestStats
    ) -> Attempt:
        rules = WhisperLogitsProcessor(self._vocabulary, request.language, request.translate)
        room = self._limits.max_model_len - len(prompt.token_ids)
        items = media.place(prompt.media)
        seeded = self._seeds.seeded(sampling, prompt.token_ids, items)
        sequence = SequenceState(
            prompt.token_ids,
            items,
            prompt.layout,
            SamplerConfig(seeded, logits_processors=[rules]),
            Detokenizer(self._tokenizer, ()),
            StopChecker(Stopping(), frozenset([self._vocabulary.end]), room),
            request.cache_salt,
            request.lora.number,
        )
        async with self._engine.generate(sequence, media, stats) as batches:
            text = "".join([token.text async for tokens in batches for token in tokens])
        return Attempt(
            language=rules.language,
            tokens=rules.tokens,
            temperature=sampling.temperature,
            avg_logprob=rules.avg_logprob,
            compression_ratio=compression_ratio(text),
            no_speech_prob=rules.no_speech_prob or 0.0,
            pace=fastest_pace(rules.tokens, self._vocabulary.first_timestamp),
        )
