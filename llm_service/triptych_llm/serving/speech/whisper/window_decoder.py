"""Decodes one window with Whisper, again if need be."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from triptych_llm.request import SamplingParams
from triptych_llm.serving.speech.events import Scores, compression_ratio
from triptych_llm.serving.speech.whisper.first_impression import Impression
from triptych_llm.serving.speech.whisper.hints import skips_hinted_words
from triptych_llm.serving.speech.whisper.logits_processor import WhisperLogitsProcessor
from triptych_llm.serving.speech.whisper.passages import Window
from triptych_llm.serving.speech.whisper.timestamps import TICK_SAMPLES, fastest_pace
from triptych_llm.serving.speech.whisper.window_run import GREEDY, Job, WindowRun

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
# Music and applause are often below _NO_SPEECH_PROB. But then the model is sure of no language, and of no first word.
_DOUBT_OF_SPEECH_PROB = 0.1
_SURE_LANGUAGE_PROB = 0.9
_GUESSED_WORD_LOGPROB = -1.8
_FLUENT_LOGPROB = -0.5
_LEAST_TOKENS_PER_S = 2
_OPENING_TOKENS = 10


@dataclass(frozen=True)
class Attempt(Scores):
    """One decoding of a window, with the measures by which it is judged."""

    language: str
    text: str
    tokens: Sequence[int]
    pace: float  # Of its fastest segment, in tokens a second.
    first_word_logprob: float
    impression: Impression

    def is_silence(self, window: Window) -> bool:
        """Whether nobody speaks. In steady noise the model invents likely words, so there they prove nothing."""
        says_so = self.no_speech_prob > _NO_SPEECH_PROB
        if self._is_invented(window):
            return True
        if window.is_passed_over:  # It is more often music or applause than speech.
            return says_so or self.avg_logprob < _SURE_LOGPROB
        return says_so and (window.is_noise or self.avg_logprob < _UNLIKELY_LOGPROB)

    def _is_invented(self, window: Window) -> bool:
        """Whether the text is made up for music or the like.

        The model guesses at speech that it knows badly too, but that has many words, and sounds like a voice.
        """
        is_fluent = self.avg_logprob >= _FLUENT_LOGPROB and not self.is_loop
        knows_language = self.impression.language_prob >= _SURE_LANGUAGE_PROB
        if is_fluent or knows_language or self.first_word_logprob >= _GUESSED_WORD_LOGPROB:
            return False
        is_sparse = len(self.tokens) < _LEAST_TOKENS_PER_S * self.impression.speech_s
        return is_sparse or (self.no_speech_prob > _DOUBT_OF_SPEECH_PROB and not window.has_syllables)

    @property
    def is_loop(self) -> bool:
        return self.compression_ratio > (_REPETITIVE_RATIO if self.pace > _LOOP_TOKENS_PER_S else _LOOP_RATIO)


@dataclass(frozen=True)
class WindowDecoder:
    """A window, and all that its text depends on. It is told no earlier text, lest a mistake repeat."""

    job: Job
    window: Window
    impression: Impression
    language: str
    hint: Sequence[int]
    said: Sequence[int] = ()  # The tokens with which its text is known to begin.

    async def decode(self) -> Attempt:
        """With the hint, unless that makes the model skip the first words, or invent some where nobody speaks."""
        if self.said or not self.hint:
            return await self._best_attempt()
        unhinted = dataclasses.replace(self, hint=())
        opening = await unhinted._attempt(GREEDY, _OPENING_TOKENS)
        if opening.is_silence(self.window) and (whole := await unhinted._best_attempt()).is_silence(self.window):
            return whole
        attempt = await self._best_attempt()
        hint = self.job.model.tokenizer.decode(self.hint)
        if skips_hinted_words(hint, opening.text, "" if attempt.is_silence(self.window) else attempt.text):
            return await unhinted._best_attempt()
        return attempt

    async def _best_attempt(self) -> Attempt:
        """The first good one, or else the best."""
        asked = self.job.request.sampling
        if asked.temperature or self.job.request.is_unfinished:
            return await self._attempt(asked)
        attempts = []
        min_p = max(asked.min_p, _FALLBACK_MIN_P)
        for seed, temperature in enumerate(_FALLBACK_TEMPERATURES, asked.seed or 0):
            sampling = dataclasses.replace(asked, temperature=temperature, min_p=min_p, seed=seed)
            attempts.append(attempt := await self._attempt(sampling))
            if attempt.is_silence(self.window) or (attempt.avg_logprob >= _UNLIKELY_LOGPROB and not attempt.is_loop):
                return attempt
        return max(attempts, key=lambda each: (not each.is_loop, each.avg_logprob))

    async def _attempt(self, sampling: SamplingParams, max_tokens: int | None = None) -> Attempt:
        vocabulary = self.job.vocabulary
        samples = self.window.samples
        unsaid_tick = (self.window.unsaid_before - samples.start) // TICK_SAMPLES
        rules = WhisperLogitsProcessor(vocabulary, unsaid_tick, self.said)
        text = await WindowRun(self.job, samples, self._prompt(rules.tokens), [rules], sampling, max_tokens).finish()
        return Attempt(
            language=self.language,
            text=text,
            tokens=rules.tokens,
            temperature=sampling.temperature,
            avg_logprob=rules.avg_logprob,
            compression_ratio=compression_ratio(text),
            no_speech_prob=0.0 if self.said else self.impression.no_speech_prob,
            pace=fastest_pace(rules.tokens, vocabulary.first_timestamp),
            first_word_logprob=rules.first_word_logprob,
            impression=self.impression,
        )

    def _prompt(self, written: Sequence[int]) -> list[int]:
        """What is `written` takes its room from the hint."""
        vocabulary = self.job.vocabulary
        hint = self.hint[max(0, len(self.hint) + len(written) - self.job.model.limits.max_model_len // 2) :]
        opening = vocabulary.opening(self.language, self.job.request.translate)
        return [vocabulary.previous, *hint, *opening, *written] if hint else [*opening, *written]
