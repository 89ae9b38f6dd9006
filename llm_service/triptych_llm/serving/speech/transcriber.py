"""A transcription's path through the service."""

import asyncio
import contextlib
import dataclasses
import zlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from triptych_common.errors import MediaBudgetExceeded
from triptych_common.media import SAMPLE_RATE, Modality, Size
from triptych_common.models.families.audio import WINDOW_POSITIONS, WINDOW_SAMPLES
from triptych_llm.encoder.client import EncoderPool
from triptych_llm.encoder.session import MediaFeed
from triptych_llm.engine.detokenizer import Answer
from triptych_llm.engine.dispatch import Dispatcher
from triptych_llm.inputs.layout import Layout, View
from triptych_llm.inputs.prompt import PlacedMedia, Prompt
from triptych_llm.loading import LoadedModel
from triptych_llm.request import SamplingParams, SpeechRequest, Stopping
from triptych_llm.serving.speech.logits_processor import WindowGuide
from triptych_llm.serving.speech.vocabulary import SpeechVocabulary
from triptych_llm.serving.speech.windows import Timeline, fastest_pace
from triptych_llm.telemetry.request_stats import Account
from triptych_llm.usage import MediaReport, Timings, Usage
from triptych_llm.worker.sampler import SamplerState

# The thresholds of Whisper's paper.
_FALLBACK_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_REPETITIVE_RATIO, _UNLIKELY_LOGPROB, _NO_SPEECH_PROB = 2.4, -1.0, 0.6
# A refrain compresses well too, and sampling would garble it. A loop compresses far better, or outruns any speaker.
_LOOP_RATIO, _LOOP_TOKENS_PER_S = 4.0, 10
_FALLBACK_MIN_P = 0.1


@dataclass(frozen=True)
class Hearing:
    """One attempt at a window."""

    language: str
    tokens: Sequence[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    pace: float

    @property
    def is_silence(self) -> bool:
        return self.no_speech_prob > _NO_SPEECH_PROB and self.avg_logprob < _UNLIKELY_LOGPROB

    @property
    def is_loop(self) -> bool:
        return self.compression_ratio > (_REPETITIVE_RATIO if self.pace > _LOOP_TOKENS_PER_S else _LOOP_RATIO)


@dataclass(frozen=True)
class Started:
    usage: Usage
    duration_s: float


@dataclass(frozen=True)
class Segment:
    start_s: float
    end_s: float
    text: str
    tokens: Sequence[int]
    window_start_s: float
    hearing: Hearing


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str
    usage: Usage
    timings: Timings


class Transcriber:
    def __init__(
        self, model: LoadedModel, vocabulary: SpeechVocabulary, dispatcher: Dispatcher, encoders: EncoderPool
    ) -> None:
        self._tokenizer, self._limits, self._vocabulary = model.tokenizer, model.limits, vocabulary
        self._dispatcher, self._encoders = dispatcher, encoders

    async def transcribe(
        self, request: SpeechRequest, account: Account
    ) -> AsyncGenerator[Started | Segment | Transcript, None]:
        """A window is not told the text before it, since that lets one mistake repeat through the rest."""
        request = dataclasses.replace(request, language=self._vocabulary.language_code(request.language))
        hint, texts = await asyncio.to_thread(self._hint, request.prompt), []
        with contextlib.closing(
            MediaFeed(self._encoders, [request.audio], account.request_id, account.add_range)
        ) as feed:
            (recording,) = await feed.describe()
            account.accept(Usage(len(hint), {Modality.AUDIO: self._audio_tokens(recording.size)}))
            yield Started(account.usage, recording.size.samples / SAMPLE_RATE)
            timeline, position = Timeline(recording), 0
            while window := timeline.window(position):
                hearing = await self._hear(request, self._prompt(hint, window), feed, account)
                heard = () if hearing.is_silence else hearing.tokens
                spans, position = timeline.settle(window, heard, self._vocabulary.first_timestamp)
                for start, end, tokens in spans:
                    if (text := self._tokenizer.decode(tokens)).strip():
                        texts.append(text)
                        request = dataclasses.replace(request, language=hearing.language)
                        account.update(account.usage.with_more(len(tokens)))
                        seconds = start / SAMPLE_RATE, end / SAMPLE_RATE
                        yield Segment(*seconds, text, tokens, window.start / SAMPLE_RATE, hearing)
        yield Transcript("".join(texts).strip(), request.language, account.usage, account.close("stop"))

    def _hint(self, prompt: str) -> list[int]:
        """The end of the caller's prompt, which may take half the context."""
        most, tokenizer = self._limits.max_model_len // 2 - 1, self._tokenizer
        text = prompt.strip()[-most * tokenizer.longest_token :]
        return tokenizer.encode(tokenizer.escape(" " + text))[-most:] if text else []

    def _audio_tokens(self, size: Size) -> int:
        tokens, most = -(-size.samples // WINDOW_SAMPLES) * WINDOW_POSITIONS, self._limits.max_mm_tokens
        if most is not None and tokens > most:
            raise MediaBudgetExceeded(f"The audio needs {tokens} tokens, but --max-mm-tokens is {most}.", "file")
        return tokens

    def _prompt(self, hint: list[int], window: range) -> Prompt:
        size, rows = Size(samples=len(window), first_sample=window.start), range(WINDOW_POSITIONS)
        media = PlacedMedia(size, rows, MediaReport(Modality.AUDIO, len(rows), len(rows), size, downsized=False))
        tokens = [self._vocabulary.previous, *hint, self._vocabulary.start] if hint else [self._vocabulary.start]
        return Prompt(tokens, [media], Layout(self._limits.cross_len(len(rows)), [View(0, rows)]))

    async def _hear(self, request: SpeechRequest, prompt: Prompt, feed: MediaFeed, account: Account) -> Hearing:
        """The first good attempt, or else the best. Later ones find the window's rows in the prefix cache."""
        if request.temperature:
            return await self._attempt(request, prompt, SamplingParams(request.temperature), feed, account)
        attempts = []
        for seed, temperature in enumerate(_FALLBACK_TEMPERATURES):
            sampling = SamplingParams(temperature, min_p=_FALLBACK_MIN_P, seed=seed)
            attempts.append(hearing := await self._attempt(request, prompt, sampling, feed, account))
            if hearing.is_silence or (hearing.avg_logprob >= _UNLIKELY_LOGPROB and not hearing.is_loop):
                return hearing
        return max(attempts, key=lambda each: (not each.is_loop, each.avg_logprob))

    async def _attempt(
        self, request: SpeechRequest, prompt: Prompt, sampling: SamplingParams, feed: MediaFeed, account: Account
    ) -> Hearing:
        guide = WindowGuide(self._vocabulary, request.language, request.translate)
        room = self._limits.max_model_len - len(prompt.tokens)
        answer = Answer(self._tokenizer, (), Stopping(), frozenset([self._vocabulary.end]), room)
        job = self._dispatcher.job(prompt, feed, SamplerState(sampling, (), guide), answer)
        async with self._dispatcher.running(job, prompt, feed, account) as batches:
            text = "".join([token.text async for tokens in batches for token in tokens]).strip().encode()
        return Hearing(
            language=guide.language,
            tokens=guide.tokens,
            temperature=sampling.temperature,
            avg_logprob=guide.avg_logprob,
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=guide.no_speech_prob or 0.0,
            pace=fastest_pace(guide.tokens, self._vocabulary.first_timestamp),
        )
