"""The plain types that describe an image, a recording or a video, shared by all services."""

import math
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import NamedTuple

SAMPLE_RATE = 16_000
"""The rate, in Hz, of the mono audio that every model takes. Every count of samples is at this rate."""

LOUDNESS_SAMPLES = SAMPLE_RATE // 10
"""The samples that one byte of `Description.loudness` covers."""

REREAD_SAMPLES = 240 * SAMPLE_RATE
"""How far back a caller may go in a recording, and not have it all decoded again."""

JPEG_START = b"\xff\xd8\xff"

Color = bytes
"""Red, green and blue, a byte each. Empty where no colour is meant."""


class Modality(StrEnum):
    IMAGE = "image"
    AUDIO = "audio"
    VIDEO = "video"
    DOCUMENT = "document"  # Its pages are encoded and counted as images.


TOKEN_MODALITIES = (Modality.IMAGE, Modality.AUDIO, Modality.VIDEO)
"""Those by which usage counts encoder tokens."""


class Detail(StrEnum):
    """How finely an image or video is encoded, as OpenAI's `detail` field asks."""

    LOW = "low"
    HIGH = "high"


@dataclass(frozen=True)
class Size:
    """The extent of a media item, as decoded or as it is to be encoded. Fields of other modalities are zero.

    A size to encode at says all that decides the embeddings' layout, so it means the same to both services.
    """

    width: int = 0
    height: int = 0
    frames: int = 0
    duration_s: float = 0.0  # Of a video.
    samples: int = 0
    first_sample: int = 0  # Where an excerpt starts in its recording.
    split: bool | None = None  # Whether Idefics3 or Gemma 3 cuts the image into tiles. None: as its settings say.
    frames_before: int = 0  # Those at a video's start that are left out before it is sampled.
    frames_after: int = 0  # And those at its end.

    @property
    def sides(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def modality(self) -> Modality:
        return Modality.AUDIO if self.samples else Modality.VIDEO if self.frames else Modality.IMAGE


class Page(NamedTuple):
    """A page of a document."""

    number: int  # Its place in the file, from 1.
    size: Size


@dataclass(frozen=True)
class Description:
    """What the encoder learns about a file by decoding it."""

    size: Size
    loudness: bytes = b""  # Of audio: for each LOUDNESS_SAMPLES, how many decibels it is below full scale.
    _: KW_ONLY
    voice_loudness: bytes = b""  # The same, of only the frequencies of a voice. An older encoder gives none.
    pages: tuple[Page, ...] = ()  # Of a document: those that were chosen.
    total_pages: int = 0  # Of a PDF or a TIFF, even as an image.


def resampled_length(num_samples: int, rate: int) -> int:
    """How many samples they are at SAMPLE_RATE. It rounds up, exactly as librosa does."""
    return math.ceil(num_samples * (SAMPLE_RATE / rate))


def is_frame_list(video: bytes) -> bool:
    """Whether a video's file is JPEGs, one after another."""
    return video.startswith(JPEG_START)
