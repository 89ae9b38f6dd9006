"""Where each window of a recording starts, and which of its segments stand."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from triptych_common.errors import MediaBudgetExceeded
from triptych_common.media import LOUDNESS_SAMPLES, SAMPLE_RATE, Description
from triptych_common.models.families.audio import WINDOW_SAMPLES
from triptych_common.silence import is_steady_noise

_TICK_SAMPLES = SAMPLE_RATE // 50  # From one timestamp to the next.
_EDGE_SAMPLES = SAMPLE_RATE  # A segment that ends this near a join may have a word cut in two.
_LEAST_ADVANCE = SAMPLE_RATE
_OVERLAP_SAMPLES = 5 * SAMPLE_RATE  # The model overlooks speech that starts at the end of a window with no other.
_PAUSE_FRAMES = 10  # Of loudness.
_LEAD_FRAMES = 3
_CUT_SEARCH_SAMPLES = 30 * SAMPLE_RATE
_CUT_WEIGHTS = (1, 2, 3, 2, 1)  # A cut is judged with its neighbours, since a word has brief silences too.
_SILENT_DB = -80
_MUTED_DB = -60
_NOISE_DB = -20  # Music may be as steady as noise, but is louder.
_BELOW_PEAK_DB = 30
_ABOVE_FLOOR_DB = 6


class Span(NamedTuple):
    """A segment, in samples from the start of the recording."""

    start: int
    end: int
    tokens: Sequence[int]


class Timeline:
    """Where a recording has sound, and so where its windows go."""

    def __init__(self, recording: Description) -> None:
        """Silence is absolute, or near the recording's floor and far below its peak, or a muted microphone's hiss."""
        self._samples = recording.size.samples
        self._loudness = recording.loudness
        levels = -np.frombuffer(recording.loudness, np.uint8).astype(np.int32)
        quiet = min(np.percentile(levels, 10) + _ABOVE_FLOOR_DB, levels.max() - _BELOW_PEAK_DB)
        if levels.max() <= _MUTED_DB and is_steady_noise(recording.loudness, _MUTED_DB):
            quiet = _MUTED_DB
        self._sounds = np.flatnonzero(levels > max(_SILENT_DB, quiet))

    def window(self, start: int) -> range:
        """The next samples to hear, or none. A pause is skipped: after one, the model invents or misplaces words."""
        frame = start // LOUDNESS_SAMPLES
        if (index := self._sounds.searchsorted(frame)) == len(self._sounds):
            return range(0)
        if self._sounds[index] - frame >= _PAUSE_FRAMES:
            start = int(self._sounds[index] - _LEAD_FRAMES) * LOUDNESS_SAMPLES
        return range(start, min(start + WINDOW_SAMPLES, self._samples))

    def cut_at_pauses(self, most_samples: int) -> list[range]:
        """Windows that cover the recording exactly once. Each ends where the last part of its longest is quietest."""
        quietness = np.convolve(np.frombuffer(self._loudness, np.uint8), _CUT_WEIGHTS, "same")
        cuts = [0]
        while self._samples - cuts[-1] > most_samples:
            latest = min(cuts[-1] + most_samples, self._samples - _LEAST_ADVANCE)
            earliest = latest - min(most_samples // 2, _CUT_SEARCH_SAMPLES)
            frames = range(latest // LOUDNESS_SAMPLES - 1, earliest // LOUDNESS_SAMPLES, -1)
            cuts.append(max(frames, key=quietness.__getitem__) * LOUDNESS_SAMPLES + LOUDNESS_SAMPLES // 2)
        return list(itertools.starmap(range, itertools.pairwise([*cuts, self._samples])))

    def sound_in(self, window: range) -> range:
        """The window without the silence at its ends. It is empty if there is nothing else."""
        first, end = self._sounds.searchsorted([window.start // LOUDNESS_SAMPLES, window.stop / LOUDNESS_SAMPLES])
        if first == end:
            return range(0)
        start = int(self._sounds[first]) * LOUDNESS_SAMPLES
        stop = int(self._sounds[end - 1] + 1) * LOUDNESS_SAMPLES
        return range(max(start, window.start), min(stop, window.stop))

    def is_noise(self, window: range) -> bool:
        """Whether the window's loudness shows no sign of a voice. One may still be buried in the noise."""
        frames = slice(window.start // LOUDNESS_SAMPLES, -(-window.stop // LOUDNESS_SAMPLES))
        return is_steady_noise(self._loudness[frames], _NOISE_DB)

    def settle(self, window: range, tokens: Sequence[int], first_timestamp: int) -> tuple[list[Span], int]:
        """The segments that stand, and where to go on. What a join may have cut is left to the next window."""
        last_sound = self._sounds[-1] * LOUDNESS_SAMPLES
        is_last = last_sound < window.stop
        if not any(token < first_timestamp for token in tokens):
            return [], self._samples if is_last else window.stop - _OVERLAP_SAMPLES
        spans, unfinished = _split(window, tokens, first_timestamp)
        if is_last and (not unfinished or spans[-1].start > last_sound - _EDGE_SAMPLES):
            return spans, self._samples
        whole = [span for span in spans[: len(spans) - unfinished] if span.end <= window.stop - _EDGE_SAMPLES]
        if whole and whole[-1].end >= window.start + _LEAST_ADVANCE:
            return whole, whole[-1].end
        return spans, self._samples if is_last else max(spans[-1].end, window.start + _LEAST_ADVANCE)


def check_budget(audio_tokens: int, max_mm_tokens: int | None) -> None:
    """The budget is for all of a recording's windows together."""
    if max_mm_tokens is not None and audio_tokens > max_mm_tokens:
        message = f"The audio needs {audio_tokens} tokens, but --max-mm-tokens is {max_mm_tokens}."
        raise MediaBudgetExceeded(message, "file")


def fastest_pace(tokens: Sequence[int], first_timestamp: int) -> float:
    """The tokens a second of the segment that has the most."""
    spans, _ = _split(range(WINDOW_SAMPLES), tokens, first_timestamp)
    return max((len(span.tokens) * SAMPLE_RATE / max(span.end - span.start, SAMPLE_RATE) for span in spans), default=0)


def _split(window: range, tokens: Sequence[int], first_timestamp: int) -> tuple[list[Span], bool]:
    """The segments, and whether the last is unfinished. That one runs to the window's end."""
    stamps = [index for index, token in enumerate(tokens) if token >= first_timestamp]

    def sample(index: int) -> int:
        return min(window.start + (tokens[index] - first_timestamp) * _TICK_SAMPLES, window.stop)

    spans = [Span(sample(a), sample(b), tokens[a : b + 1]) for a, b in zip(stamps[::2], stamps[1::2], strict=False)]
    if unfinished := bool(len(stamps) % 2):
        spans.append(Span(sample(stamps[-1]), window.stop, tokens[stamps[-1] :]))
    return spans, unfinished
