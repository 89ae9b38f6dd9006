"""The loudness of a recording, by which its speech and its silences are found."""

import numpy as np
from numpy.typing import NDArray

from triptych_common.audio.importing import import_librosa
from triptych_common.media import LOUDNESS_SAMPLES

_QUIETEST_POWER = 1e-25  # -250 dB, which still fits in a byte.


def measure_loudness(samples: NDArray[np.float32]) -> bytes:
    """One byte for each LOUDNESS_SAMPLES: the decibels by which their RMS is below full scale.

    Samples left over at the end get a byte of their own.
    """
    whole, rest = np.split(samples, [len(samples) - len(samples) % LOUDNESS_SAMPLES])
    levels = np.concatenate([frame_levels(whole, LOUDNESS_SAMPLES), frame_levels(rest, len(rest))])
    return bytes((-levels).round().astype(np.uint8))


def frame_levels(samples: NDArray[np.float32], frame_samples: int) -> NDArray[np.float32]:
    """The RMS of each frame, in decibels from -250 to 0 at full scale. The samples are whole frames.

    The RMS is taken about a frame's mean, since a constant offset makes no sound.
    """
    if not len(samples):
        return np.empty(0, np.float32)
    frames = samples.reshape(-1, frame_samples)
    centred = (frames - frames.mean(axis=1, dtype=np.float64, keepdims=True).astype(np.float32)).ravel()
    (rms,) = import_librosa().feature.rms(y=centred, frame_length=frame_samples, hop_length=frame_samples, center=False)
    return 10 * np.log10(np.square(rms).clip(_QUIETEST_POWER, 1))
