"""Plain types for media items."""

from dataclasses import dataclass
from enum import StrEnum

SAMPLE_RATE = 16_000
"""Every model here hears mono at this rate, and every count of samples is at it."""

LOUDNESS_SAMPLES = SAMPLE_RATE // 10


class Modality(StrEnum):
    IMAGE = "image"
    AUDIO = "audio"
    VIDEO = "video"


class Detail(StrEnum):
    LOW = "low"
    HIGH = "high"


@dataclass(frozen=True)
class Size:
    """The extent of an item, or of what is made of it. Fields that do not apply to its modality are zero."""

    width: int = 0
    height: int = 0
    frames: int = 0
    duration_s: float = 0.0  # Of a video.
    samples: int = 0
    first_sample: int = 0  # Of an excerpt.

    @property
    def sides(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def modality(self) -> Modality:
        return Modality.AUDIO if self.samples else Modality.VIDEO if self.frames else Modality.IMAGE


@dataclass(frozen=True)
class Description:
    """What decoding a file tells."""

    size: Size
    loudness: bytes = b""  # Of audio: for each LOUDNESS_SAMPLES, the decibels by which its RMS is below full scale.
