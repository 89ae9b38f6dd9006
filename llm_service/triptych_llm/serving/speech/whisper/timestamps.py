"""Reads Whisper's timestamps."""

from collections.abc import Sequence
from typing import NamedTuple

from triptych_common.media import SAMPLE_RATE
from triptych_common.models.families.audio import WINDOW_SAMPLES

TICK_SAMPLES = SAMPLE_RATE // 50  # From one timestamp to the next.


class Span(NamedTuple):
    """A segment, in samples from the start of the recording."""

    start: int
    end: int
    tokens: Sequence[int]


def split_spans(window: range, tokens: Sequence[int], first_timestamp: int) -> tuple[list[Span], bool]:
    """The segments, and whether the last is unfinished. That one runs to the window's end."""
    stamps = [index for index, token in enumerate(tokens) if token >= first_timestamp]

    def sample(index: int) -> int:
        return min(window.start + (tokens[index] - first_timestamp) * TICK_SAMPLES, window.stop)

    spans = [Span(sample(a), sample(b), tokens[a : b + 1]) for a, b in zip(stamps[::2], stamps[1::2], strict=False)]
    if unfinished := bool(len(stamps) % 2):
        spans.append(Span(sample(stamps[-1]), window.stop, tokens[stamps[-1] :]))
    return spans, unfinished


def fastest_pace(tokens: Sequence[int], first_timestamp: int) -> float:
    """The tokens a second of the segment that has the most."""
    spans, _ = split_spans(range(WINDOW_SAMPLES), tokens, first_timestamp)
    return max((len(span.tokens) * SAMPLE_RATE / max(span.end - span.start, SAMPLE_RATE) for span in spans), default=0)
