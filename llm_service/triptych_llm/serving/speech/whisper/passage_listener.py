"""Hears one passage of a recording with Whisper, window by window."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from triptych_common.media import SAMPLE_RATE
from triptych_llm.serving.speech.events import Segment, Word
from triptych_llm.serving.speech.whisper.first_impression import first_impression
from triptych_llm.serving.speech.whisper.language_tracking import LanguageHistory, choose_language, find_change
from triptych_llm.serving.speech.whisper.passages import Passage, Window
from triptych_llm.serving.speech.whisper.timestamps import Span
from triptych_llm.serving.speech.whisper.window_decoder import Attempt, WindowDecoder
from triptych_llm.serving.speech.whisper.window_run import Job
from triptych_llm.serving.speech.whisper.word_alignment import align_words
from triptych_llm.serving.speech.words import speech_of
from triptych_llm.usage import Usage

_SLOWEST_TOKEN_S = 0.5


class Heard(NamedTuple):
    """A segment that stands, and the decoding that gave it."""

    start_s: float
    end_s: float
    text: str
    tokens: Sequence[int]
    words: Sequence[Word]
    window: range
    attempt: Attempt

    def segment(self, usage: Usage) -> Segment:
        start_s, end_s, text, tokens, words, window, attempt = self
        window_start_s = window.start / SAMPLE_RATE
        return Segment(start_s, end_s, text, tokens, window_start_s, attempt, usage, attempt.language, words)


class PassageListener:
    """Make one for each passage in the recording's order. They may then listen in any order."""

    def __init__(self, job: Job, history: LanguageHistory, hint: Sequence[int], said: Sequence[int]) -> None:
        """`said` are the tokens with which the passage's text is known to begin."""
        self._job = job
        self._hint = hint
        self._said = said
        self._language_before, self._end_in = history.add_passage()
        self._language = ""  # Of the last words that it has heard.

    async def listen(self, passage: Passage) -> AsyncIterator[Heard]:
        async for heard in self._listen(passage):
            yield heard
        self._end_in(self._language)

    async def _listen(self, passage: Passage) -> AsyncIterator[Heard]:
        """Where the language changes, the passage is split, since Whisper would translate the rest of a window."""
        while window := passage.window:
            outcome = await self._decode_or_find_change(window)
            if isinstance(outcome, int):
                before, passage = passage.split(outcome)
                async for heard in self._listen(before):
                    yield heard
                continue
            self._said = ()
            for heard in await self._settle(passage, window, outcome):
                self._language = heard.attempt.language
                yield heard

    async def _decode_or_find_change(self, window: Window) -> Attempt | int:
        """The window's text, or the sample at which its language changes. Both are begun, so that they share steps."""
        job = self._job
        impression = await first_impression(job, window.samples)
        language = job.request.language or await choose_language(impression, self._last_language)
        decoder = WindowDecoder(job, window, impression, language, self._hint, self._said)
        decoding = asyncio.create_task(decoder.decode())
        try:
            position = None if job.request.language else await find_change(job, window.samples)
            return position or await decoding
        finally:
            decoding.cancel()
            await asyncio.gather(decoding, return_exceptions=True)

    async def _last_language(self) -> str:
        return self._language or await self._language_before()

    async def _settle(self, passage: Passage, window: Window, attempt: Attempt) -> list[Heard]:
        """The segments that stand. Each begins and ends with its words, if they are timed, or else with its speech."""
        job = self._job
        decode = job.model.tokenizer.decode
        tokens = () if attempt.is_silence(window) else attempt.tokens
        settled = passage.settle(tokens, job.vocabulary.first_timestamp, is_only_try=job.request.is_unfinished)
        spans = [span for span in settled if decode(span.tokens).strip()]
        words: Sequence[Sequence[Word]] = [()] * len(spans)
        if any(job.request.word_times or self._has_other_sound(span) for span in spans):
            latest = min(passage.window.samples.start, window.samples.stop) if passage.window else window.samples.stop
            words = await align_words(job, window.samples, attempt.language, spans, latest)
        heard = []
        for span, own in zip(spans, words, strict=True):
            text = decode(span.tokens)
            if own:
                seconds = own[0].start_s, own[-1].end_s
            else:
                speech = speech_of(text, range(span.start, span.end), job.timeline)
                seconds = speech[0].start / SAMPLE_RATE, speech[-1].stop / SAMPLE_RATE
            listed = own if job.request.word_times else ()
            heard.append(Heard(*seconds, text, span.tokens, listed, window.samples, attempt))
        return heard

    def _has_other_sound(self, span: Span) -> bool:
        """Whether it has far more sound than its words need, as with music. Only their times can then tell its own."""
        return self._job.timeline.speech_seconds(range(span.start, span.end)) > _SLOWEST_TOKEN_S * len(span.tokens)
