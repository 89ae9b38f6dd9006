"""Follows the language of a recording. It changes only on several seconds of speech that are surely in another."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence

from triptych_common.media import SAMPLE_RATE
from triptych_llm.serving.speech.whisper.first_impression import Impression, first_impression, impressions_of_parts
from triptych_llm.serving.speech.whisper.window_run import Job

_LEAST_SPEECH_S = 2.5
_LEAST_RUN_S = 2.0  # For a suspicion. Each side is then heard alone, and judged as any window is.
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
    likeliest = heard.language
    is_clear = heard.speech_s >= _LEAST_SPEECH_S and heard.language_prob >= _LEAST_PROB
    rivals = [code for code in probs if code != likeliest and _LEAST_ODDS * probs[code] > probs[likeliest]]
    if is_clear and not rivals:
        return likeliest
    before = await language_before()
    return before if before in (rivals if is_clear else probs) else likeliest


async def find_change(job: Job, window: range) -> int | None:
    """The sample at which another language first seems to take over, if one does."""
    parts = job.timeline.phrases_in(window, _PHRASE_SAMPLES)
    if len(parts) < 2 or job.timeline.speech_seconds(window) < 2 * _LEAST_RUN_S:
        return None
    phrases = await impressions_of_parts(job, window, parts)
    sure = [index for index, each in enumerate(phrases) if each.language_prob >= _LEAST_PROB]
    runs = [list(run) for _, run in itertools.groupby(sure, lambda index: phrases[index].language)]
    ends = [run[-1] for run in runs if sum(phrases[index].speech_s for index in run) >= _LEAST_RUN_S]
    for before, after in itertools.pairwise(ends):
        if phrases[before].language != phrases[after].language:
            return await _place_change(job, phrases, before, phrases[after].language)
    return None


async def _place_change(job: Job, phrases: Sequence[Impression], last_sure: int, new_language: str) -> int:
    """A phrase's embeddings have some of its neighbours' language. So those near the change are encoded alone."""

    async def is_new(index: int) -> bool:
        alone = await first_impression(job, phrases[index].samples)
        return alone.language_probs[new_language] > alone.language_probs[phrases[last_sure].language]

    first_new = last_sure + 1
    while first_new < len(phrases) - 1 and not await is_new(first_new):
        first_new += 1
    while 1 < first_new <= last_sure + 1 and await is_new(first_new - 1):
        first_new -= 1
    return phrases[first_new].samples.start
