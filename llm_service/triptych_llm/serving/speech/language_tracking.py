"""Follows the language of a recording. It changes only on several seconds of speech that are surely in another."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from triptych_common.media import SAMPLE_RATE
from triptych_llm.serving.speech.first_impression import Impression
from triptych_llm.serving.speech.timeline import Timeline

_LEAST_SPEECH_S = 2.5
_LEAST_PROB = 0.5
_LEAST_ODDS = 10  # Of a new language against the one before.
_PHRASE_SAMPLES = 4 * SAMPLE_RATE


class LanguageHistory:
    """The language in which each passage of a recording ends. Passages are heard at once, so one may have to wait."""

    def __init__(self, usual_language: str) -> None:
        self._usual_language = usual_language
        self._endings: list[asyncio.Future[str]] = []

    def add_passage(self) -> tuple[Callable[[], Awaitable[str]], Callable[[str], None]]:
        """For the next passage: what gives the language before it, and what takes its own, empty if it has no words."""
        num_before = len(self._endings)
        self._endings.append(asyncio.get_running_loop().create_future())

        async def language_before() -> str:
            for number in reversed(range(num_before)):
                if language := await asyncio.shield(self._endings[number]):
                    return language
            return self._usual_language

        return language_before, self._endings[-1].set_result


async def choose_language(heard: Impression, language_before: Callable[[], Awaitable[str]]) -> str:
    """A window's language. It waits for the one before only if that could make a difference."""
    probs = heard.language_probs
    likeliest = max(probs, key=probs.__getitem__)
    is_clear = heard.speech_s >= _LEAST_SPEECH_S and probs[likeliest] >= _LEAST_PROB
    rivals = [code for code in probs if code != likeliest and _LEAST_ODDS * probs[code] > probs[likeliest]]
    if is_clear and not rivals:
        return likeliest
    before = await language_before()
    return before if before in (rivals if is_clear else probs) else likeliest


def phrases_to_compare(timeline: Timeline, window: range) -> list[range]:
    """The parts of a window between which the language may change. None if it has too little speech for two."""
    has_enough = timeline.speech_seconds(window) >= 2 * _LEAST_SPEECH_S
    return timeline.phrases_in(window, _PHRASE_SAMPLES) if has_enough else []


def first_change(phrases: Sequence[Impression]) -> int | None:
    """The sample at which another language first takes over, on the likeliest path by Viterbi's method.

    A phrase counts by its speech and the square of the model's probability, so that a guess counts for little.
    """
    if not phrases:
        return None
    gains = np.array([each.speech_s * np.square(list(each.language_probs.values())) for each in phrases])
    totals = [gains[-1]]  # For each phrase and language: the most that a path gains from there on.
    for own in gains[-2::-1]:
        totals.insert(0, own + np.maximum(totals[0], totals[0].max() - _LEAST_SPEECH_S))
    language = totals[0].argmax()
    for phrase, best in zip(phrases[1:], totals[1:], strict=True):
        if best[language] < best.max() - _LEAST_SPEECH_S:
            return phrase.samples.start
    return None
