"""The formats of live audio, which is held in the bytes that it came in."""

import functools
import io
import wave
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from triptych_common.audio.loudness import voice_levels
from triptych_llm.request import require

Encoding = Literal["pcm_s16le", "pcm_mulaw", "pcm_alaw"]  # As FFmpeg names them.

FRAME_S = 0.02
"""The time that one level covers."""

_RATES = range(8_000, 48_001)
_FULL_SCALE = np.float32(1 << 15)


@dataclass(frozen=True)
class AudioFormat:
    """How mono audio without a header is written."""

    encoding: Encoding
    rate: int

    def __post_init__(self) -> None:
        require(self.rate in _RATES, "sample_rate", f"from {_RATES[0]} to {_RATES[-1]}")

    @property
    def sample_bytes(self) -> int:
        return 2 if self.encoding == "pcm_s16le" else 1

    @property
    def frame_bytes(self) -> int:
        return self.size_bytes(FRAME_S)

    def size_bytes(self, duration_s: float) -> int:
        return round(duration_s * self.rate) * self.sample_bytes

    def duration_s(self, size_bytes: int) -> float:
        return size_bytes // self.sample_bytes / self.rate

    def load(self) -> None:
        """Imports all that `levels` and `as_wav` need. It may take a second or two, so no event loop calls it."""
        self.levels(bytes(self.frame_bytes))

    def levels(self, audio: bytes | bytearray) -> NDArray[np.float32]:
        """The loudness of each whole frame in the frequencies of a voice, in decibels."""
        samples = self._decode(audio[: len(audio) - len(audio) % self.frame_bytes])
        return voice_levels(samples.astype(np.float32) / _FULL_SCALE, self.frame_bytes // self.sample_bytes, self.rate)

    def as_wav(self, audio: bytes | bytearray) -> bytes:
        buffer = io.BytesIO()
        with wave.open(buffer, "wb") as file:
            file.setparams((1, 2, self.rate, 0, "NONE", ""))
            file.writeframes(self._decode(audio).tobytes())
        return buffer.getvalue()

    def _decode(self, audio: bytes | bytearray) -> NDArray[np.int16]:
        if self.encoding == "pcm_s16le":
            return np.frombuffer(audio, "<i2")
        return _g711_samples(self.encoding)[np.frombuffer(audio, np.uint8)]


@functools.cache
def _g711_samples(encoding: Encoding) -> NDArray[np.int16]:
    """The sample that each byte stands for."""
    import av  # Nothing else in this service needs it.

    codec = av.AudioCodecContext.create(encoding, "r")
    codec.sample_rate = _RATES[0]
    codec.layout = "mono"
    (frame,) = codec.decode(av.Packet(bytes(range(256))))
    return frame.to_ndarray()[0].astype(np.int16)
