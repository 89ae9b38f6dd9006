"""Finds the pauses in speech by its loudness, against the noise floor of the seconds around each."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

SILENT_DB = -80
_AROUND_FRAMES = 20
_VOICE_FRAMES = 5  # Fewer loud ones are a click.
_LEAST_RISE_DB = 12  # Of the voice above the floor. Below it, the noise may hide whole sentences.
_MARGIN_SHARE = 0.2  # A quiet frame is near the floor: within this share of the way up to the peak,
_MARGIN_DB = (2, 6)  # and within these bounds.
# Words have silences and weak syllables too. So the shorter a pause, the further it lies below the speech on each side.
_LEAST_FRAMES_AND_DEPTH_DB = ((3, 24), (5, 12), (10, -np.inf))


def find_pauses(levels: NDArray[np.int32]) -> list[range]:
    """The frames of each stretch in which no word is spoken, given the decibels of each tenth of a second."""
    levels = levels.clip(min=SILENT_DB)
    around = sliding_window_view(np.pad(levels, _AROUND_FRAMES, "edge"), 2 * _AROUND_FRAMES + 1)
    floor = around.min(1)
    margin = (_MARGIN_SHARE * (around.max(1) - floor)).clip(*_MARGIN_DB)
    voice = np.sort(levels)[-_VOICE_FRAMES:][0]
    is_quiet = (levels <= floor + margin) & (floor <= max(voice - _LEAST_RISE_DB, SILENT_DB))
    return [run for run in true_runs(is_quiet) if _is_pause(levels, run.start, run.stop)]


def true_runs(frames: NDArray[np.bool_]) -> list[range]:
    edges = np.flatnonzero(np.diff(frames, prepend=False, append=False))
    return [range(first, end) for first, end in edges.reshape(-1, 2).tolist()]


def _is_pause(levels: NDArray[np.int32], first: int, end: int) -> bool:
    sides = levels[:first][-_AROUND_FRAMES:], levels[end:][:_AROUND_FRAMES]
    depth = min((side.max() for side in sides if len(side)), default=SILENT_DB) - levels[first:end].mean()
    return any(end - first >= frames and depth >= least for frames, least in _LEAST_FRAMES_AND_DEPTH_DB)
