"""The loudness of a recording, by which its speech and its silences are found."""

import numpy as np
from numpy.typing import NDArray

from triptych_common.audio.importing import import_librosa
from triptych_common.media import LOUDNESS_SAMPLES, SAMPLE_RATE

_QUIETEST_POWER = 1e-25  # -250 dB, which still fits in a byte.
_VOICE_BAND_HZ = (250, 4000)  # Hum and the rumble of a room lie below it, and most of a hiss above.
_TAPER = ("tukey", 0.25)  # It keeps hum out of the band, and still weighs most of a frame fully.


class LoudnessMeter:
    """Measures a recording that comes in blocks of any length."""

    def __init__(self) -> None:
        self._loudness = bytearray()
        self._voice_loudness = bytearray()
        self._rest = np.empty(0, np.float32)  # Less than a frame.

    def add(self, samples: NDArray[np.float32]) -> None:
        samples = np.concatenate([self._rest, samples])
        whole, self._rest = np.split(samples, [len(samples) - len(samples) % LOUDNESS_SAMPLES])
        self._measure(whole, LOUDNESS_SAMPLES)

    def finish(self) -> tuple[bytes, bytes]:
        """A Description's `loudness` and `voice_loudness`. Samples left over at the end get a byte of their own."""
        self._measure(self._rest, len(self._rest))
        return bytes(self._loudness), bytes(self._voice_loudness)

    def _measure(self, samples: NDArray[np.float32], frame_samples: int) -> None:
        self._loudness += _as_bytes(frame_levels(samples, frame_samples))
        self._voice_loudness += _as_bytes(voice_levels(samples, frame_samples))


def frame_levels(samples: NDArray[np.float32], frame_samples: int) -> NDArray[np.float32]:
    """The RMS of each frame, in decibels from -250 to 0 at full scale. The samples are whole frames.

    The RMS is taken about a frame's mean, since a constant offset makes no sound.
    """
    if not len(samples):
        return np.empty(0, np.float32)
    centred = _centred(samples, frame_samples)
    (rms,) = import_librosa().feature.rms(y=centred, frame_length=frame_samples, hop_length=frame_samples, center=False)
    return _decibels(rms)


def voice_levels(samples: NDArray[np.float32], frame_samples: int, rate: int = SAMPLE_RATE) -> NDArray[np.float32]:
    """As `frame_levels`, of only the frequencies of a voice. The noise of a room is much steadier there."""
    if not len(samples):
        return np.empty(0, np.float32)
    librosa = import_librosa()
    centred = _centred(samples, frame_samples)
    spectra = librosa.stft(centred, n_fft=frame_samples, hop_length=frame_samples, window=_TAPER, center=False)
    hertz = librosa.fft_frequencies(sr=rate, n_fft=frame_samples)
    spectra[(hertz < _VOICE_BAND_HZ[0]) | (hertz > _VOICE_BAND_HZ[1])] = 0
    (rms,) = librosa.feature.rms(S=spectra, frame_length=frame_samples)
    return _decibels(rms)


def _centred(samples: NDArray[np.float32], frame_samples: int) -> NDArray[np.float32]:
    frames = samples.reshape(-1, frame_samples)
    return (frames - frames.mean(axis=1, dtype=np.float64, keepdims=True).astype(np.float32)).ravel()


def _decibels(rms: NDArray[np.float32]) -> NDArray[np.float32]:
    return 10 * np.log10(np.square(rms).clip(_QUIETEST_POWER, 1))


def _as_bytes(levels: NDArray[np.float32]) -> bytes:
    return bytes((-levels).round().astype(np.uint8))
