"""Finds where something is heard above a recording's noise, whose level may change as it goes."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from triptych_llm.serving.speech.pauses import SILENT_DB, true_runs

_FLOOR_FRAMES = 31  # A level that holds for this long is the floor. A voice falls back to the floor more often.
_RISE_SHARE = 0.25  # Speech rises this share of the way from the floor to the peak,
_RISE_DB = (3, 12)  # within these bounds.
_LEAST_PAUSE_FRAMES = 3
_LEAST_SPEECH_FRAMES = 2
_SYLLABLES_FRAMES = 11
_SYLLABLES_SWING_DB = 20


def find_speech(levels: NDArray[np.int32]) -> list[range]:
    """The frames of each stretch of speech, given the decibels of each tenth of a second. Music counts as speech."""
    levels = levels.clip(min=SILENT_DB)
    floor = ndimage.grey_opening(levels, _FLOOR_FRAMES, mode="constant", cval=levels.min())
    peak = ndimage.maximum_filter1d(levels, 2 * _FLOOR_FRAMES + 1)
    is_loud = levels > floor + (_RISE_SHARE * (peak - floor)).clip(*_RISE_DB)
    stretches: list[range] = []
    for run in true_runs(is_loud):
        goes_on = stretches and run.start - stretches[-1].stop < _LEAST_PAUSE_FRAMES
        stretches.append(range(stretches.pop().start, run.stop) if goes_on else run)
    return [each for each in stretches if len(each) >= _LEAST_SPEECH_FRAMES]


def has_syllables(levels: NDArray[np.int32]) -> bool:
    """Whether most of the speech rises and falls as far as a clear voice does. Music, or a voice in noise, does not."""
    swings = ndimage.morphological_gradient(levels.clip(min=SILENT_DB), _SYLLABLES_FRAMES)
    frames = [frame for stretch in find_speech(levels) for frame in stretch]
    return bool(frames and np.median(swings[frames]) >= _SYLLABLES_SWING_DB)
