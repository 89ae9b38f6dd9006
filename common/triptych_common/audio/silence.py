"""Tells the noise of an idle microphone from a voice, by a recording's loudness alone."""

import numpy as np
from numpy.typing import NDArray

_SILENT_DB = -120  # No microphone is this quiet, so it is a gap or padding.
_VOICE_RISE_DB = 9  # A voice rises further than this above its own pauses. Hiss, hum and rumble do not.
_CLICK_FRAMES = 2


def as_levels(loudness: bytes) -> NDArray[np.int32]:
    """`Description.loudness` in decibels, which are 0 at full scale and negative below it."""
    return -np.frombuffer(loudness, np.uint8).astype(np.int32)


def is_steady_noise(loudness: bytes, below_db: int) -> bool:
    """Whether `Description.loudness`, or a stretch of it, is only silence or even noise below that level.

    One click makes no difference.
    """
    levels = as_levels(loudness)
    levels = levels[levels > _SILENT_DB]
    if not len(levels):
        return True
    floor = np.percentile(levels, 10)
    return bool(floor < below_db and np.count_nonzero(levels > floor + _VOICE_RISE_DB) <= _CLICK_FRAMES)
