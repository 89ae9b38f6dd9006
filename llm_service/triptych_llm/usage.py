"""What a request cost. Every path reports these records."""

from dataclasses import dataclass
from typing import Literal

from triptych_common.media import Modality, Size
from triptych_common.telemetry.usage import PredictionUsage, Timings, Usage

__all__ = ["CacheOutcome", "MediaReport", "PredictionUsage", "Timings", "Usage"]

CacheOutcome = Literal["miss", "embedding", "kv"]


@dataclass(frozen=True)
class MediaReport:
    """What became of one media item."""

    modality: Modality
    tokens: int
    canvas: Size  # What the encoder saw.
    downsized: bool
    cache: CacheOutcome | None = None
    tiles: int = 1
    reused_tiles: int = 0  # Those that the encoder did not compute for it.
