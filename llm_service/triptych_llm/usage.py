"""What a request cost. Every path reports these records."""

from dataclasses import dataclass
from typing import Literal

from triptych_common.media import Modality, Size
from triptych_common.telemetry.usage import PredictionUsage, Timings, Usage

__all__ = ["CacheOutcome", "MediaReport", "PredictionUsage", "Timings", "Usage"]

CacheOutcome = Literal["miss", "embedding", "kv", "supplied"]


@dataclass(frozen=True)
class MediaReport:
    """What became of one media item, or of all the pages of a document."""

    modality: Modality
    tokens: int
    canvas: Size  # What the encoder saw.
    downsized: bool
    cache: CacheOutcome | None = None
    tiles: int = 1
    reused_tiles: int = 0  # Those that the encoder did not compute for it.
    pages: int = 0  # Only of a document.
    omitted_pages: int = 0  # Those of its file that the model did not see.
