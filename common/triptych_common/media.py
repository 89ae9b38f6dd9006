"""Plain types for media items."""

from enum import StrEnum
from typing import NamedTuple


class Modality(StrEnum):
    IMAGE = "image"
    AUDIO = "audio"
    VIDEO = "video"


class Detail(StrEnum):
    LOW = "low"
    HIGH = "high"


class Size(NamedTuple):
    width: int
    height: int
