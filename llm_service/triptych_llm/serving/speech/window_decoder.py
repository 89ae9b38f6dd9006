"""Decodes one window with Whisper, again if need be."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from triptych_common.media import Modality, Size
from triptych_common.models.families.audio import WINDOW_POSITIONS
from triptych_llm.encoder.session import MediaSession
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.inputs.prompt import PlacedMedia, Prompt
from triptych_llm.request import SamplingParams, SpeechRequest, Stopping
from triptych_llm.serving.seeds import SeedSource
from triptych_llm.serving.served_model import ServedModel
from triptych_llm.serving.speech.events import Scores, compression_ratio
from triptych_llm.serving.speech.logits_processor import WhisperLogitsProcessor
from triptych_llm.serving.speech.passages import Window
from triptych_llm.serving.speech.timestamps import TICK_SAMPLES, fastest_pace
from triptych_llm.serving.speech.vocabulary import SpeechVocabulary
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import MediaReport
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
_SURE_LOGPROB = -0.7


@dataclass(frozen=True)
class Attempt(Scores):
    """One decoding of a window, with the measures by which it is judged."""

    language: str
    tokens: Sequence[int]
    pace: float  # Of its fastest segment, in tokens a second.

    def is_silence(self, window: Window) -> bool:
        """Whether nobody speaks. In steady noise the model invents likely words, so there they prove nothing."""
        says_so = self.no_speech_prob > _NO_SPEECH_PROB
        if window.is_passed_over:  # It is more often music or applause than speech.
            return says_so or self.avg_logprob < _SURE_LOGPROB
        return says_so and (window.is_noise or self.avg_logprob < _UNLIKELY_LOGPROB)

    @property
    def is_loop(self) -> bool:
        return self.compression_ratio > (_REPETITIVE_RATIO if self.pace > _LOOP_TOKENS_PER_S else _LOOP_RATIO)


@dataclass(frozen=True)
class WindowJob:
    """What a window is decoded with. A request's jobs may run at the same time."""

    request: SpeechRequest  # Its language is a code, or empty to detect it.
    hint: Sequence[int]
    media: MediaSession  # With the recording described.
    stats: RequestStats

    def in_language(self, code: str) -> Self:
        return dataclasses.replace(self, request=dataclasses.replace(self.request, language=code))


class WindowDecoder:
    """A window's result depends only on its samples and its job. It is told no earlier text, lest a mistake repeat."""

    def __init__(self, model: ServedModel, vocabulary: SpeechVocabulary, engine: AsyncEngine) -> None:
        self._tokenizer = model.tokenizer
        self._limits = model.limits
        self._vocabulary = vocabulary
        self._engine = engine
        self._seeds = SeedSource(model.seed)

    async def decode(self, job: WindowJob, window: Window) -> Attempt:
        """The first good attempt, or else the best. Later ones find the window's embeddings in the prefix cache."""
        asked = job.request.sampling
        if asked.temperature or job.request.is_unfinished:
            return await self._attempt(job, window, asked)
        attempts = []
        min_p = max(asked.min_p, _FALLBACK_MIN_P)
        for seed, temperature in enumerate(_FALLBACK_TEMPERATURES, asked.seed or 0):
            sampling = dataclasses.replace(asked, temperature=temperature, min_p=min_p, seed=seed)
            attempts.append(attempt := await self._attempt(job, window, sampling))
            if attempt.is_silence(window) or (attempt.avg_logprob >= _UNLIKELY_LOGPROB and not attempt.is_loop):
                return attempt
        return max(attempts, key=lambda each: (not each.is_loop, each.avg_logprob))

    def _prompt(self, hint: Sequence[int], opening: Sequence[int], window: range) -> Prompt:
        size = Size(samples=len(window), first_sample=window.start)
        embeddings = range(WINDOW_POSITIONS)
        report = MediaReport(Modality.AUDIO, WINDOW_POSITIONS, size, downsized=False)
        tokens = [self._vocabulary.previous, *hint, self._vocabulary.start] if hint else [self._vocabulary.start]
        layout = self._limits.cross_layout(WINDOW_POSITIONS, [CrossView(0, embeddings)])
        return Prompt([*tokens, *opening], [PlacedMedia(size, embeddings, report)], layout)

    async def _attempt(self, job: WindowJob, window: Window, sampling: SamplingParams) -> Attempt:
        request = job.request
        unsaid_tick = (window.unsaid_before - window.samples.start) // TICK_SAMPLES
        rules = WhisperLogitsProcessor(self._vocabulary, request.language, request.translate, unsaid_tick)
        opening = rules.begin_with(window.said) if window.said else []
        hint = job.hint[max(0, len(job.hint) + len(opening) - self._limits.max_model_len // 2) :]
        prompt = self._prompt(hint, opening, window.samples)
        room = self._limits.max_model_len - len(prompt.token_ids)
        media = job.media.fork()
        items = media.place(prompt.media)
        seeded = self._seeds.seeded(sampling, prompt.token_ids, items, request.tenant)
        sequence = SequenceState(
            prompt.token_ids,
            items,
            prompt.layout,
            SamplerConfig(seeded, logits_processors=[rules]),
            Detokenizer(self._tokenizer, ()),
            StopChecker(Stopping(), frozenset([self._vocabulary.end]), room),
            request.cache_salt,
            request.lora.number,
            request.tenant,
        )
        sequence.request_key = job.media  # So other requests come before this one's further windows.
        async with self._engine.generate(sequence, media, job.stats) as batches:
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
