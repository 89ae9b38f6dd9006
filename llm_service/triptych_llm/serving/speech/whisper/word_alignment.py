"""Times Whisper's words by its alignment heads, whose cross-attention follows the speech."""

import asyncio
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych_common.audio.importing import import_librosa
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.serving.speech.events import Word
from triptych_llm.serving.speech.whisper.timestamps import TICK_SAMPLES, Span
from triptych_llm.serving.speech.whisper.window_run import Job, WindowRun
from triptych_llm.serving.speech.words import timed_words
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.worker.protocol import Alignment


async def align_words(job: Job, window: range, language: str, spans: Sequence[Span], latest: int) -> list[list[Word]]:
    """The words of each of a window's segments. None ends after the sample `latest`.

    The decoder reads the text once more, without its timestamps, as the heads were chosen for.
    """
    vocabulary = job.vocabulary
    texts = [[token for token in span.tokens if token < vocabulary.end] for span in spans]
    lead = [*vocabulary.opening(language, job.request.translate), vocabulary.no_timestamps]
    tokens = [*lead, *itertools.chain(*texts), vocabulary.end][: job.model.limits.max_model_len]
    run = WindowRun(job, window, tokens)
    run.sequence.ask_for_alignment(Alignment(vocabulary.alignment_heads, max(1, len(window) // TICK_SAMPLES)))
    await run.finish()

    def read() -> list[list[Word]]:
        # A token is spoken where the one before it attends, since that is where the model looks to predict it.
        scores = run.sequence.alignment_scores[len(lead) - 1 : len(lead) + sum(map(len, texts))]
        times = (window.start + first_ticks(scores) * TICK_SAMPLES).clip(max=latest).tolist()
        firsts = itertools.accumulate(map(len, texts), initial=0)
        return [
            timed_words(_pieces(job.model.tokenizer, text), times[first:], job.timeline)
            for text, first in zip(texts, firsts, strict=False)
        ]

    return await asyncio.to_thread(read)


def first_ticks(scores: NDArray[np.float32]) -> NDArray[np.int64]:
    """Where each token begins, on the best path through [tokens, ticks] that never goes back in either."""
    _, path = import_librosa().sequence.dtw(C=-np.nan_to_num(scores).astype(np.float64))
    tokens, ticks = path[::-1].T
    return ticks[np.diff(tokens, prepend=-1) > 0]


def warm_up() -> None:
    """Imports librosa and compiles its time warping, which take a second each."""
    first_ticks(np.zeros((2, 3), np.float32))


def _pieces(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """The text that each token adds."""
    detokenizer = Detokenizer(tokenizer, ())
    pieces = [detokenizer.add(token) for token in tokens]
    pieces[-1] += detokenizer.flush()
    return pieces
