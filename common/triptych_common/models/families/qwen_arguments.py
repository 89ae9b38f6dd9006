"""The `mm_processor_kwargs` of the Qwen-VL models, and the bounds on area that they change."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from triptych_common.errors import InvalidRequest
from triptych_common.models.families.arguments import PROCESSOR_PARAM, Amount, Arguments
from triptych_common.models.families.frames import FrameArguments


class Area(Arguments):
    """transformers' `size`. In spite of their names, these are areas in pixels."""

    shortest_edge: Amount | None = None
    longest_edge: Amount | None = None


class ImageArguments(Arguments):
    min_pixels: Amount | None = None
    max_pixels: Amount | None = None
    size: Area = Area()

    @property
    def least_pixels(self) -> float | None:
        return self.min_pixels or self.size.shortest_edge

    @property
    def most_pixels(self) -> float | None:
        return self.max_pixels or self.size.longest_edge

    def check_areas(self, scope: str = "") -> None:
        """Refuses a minimum that stands beside a lower maximum. `scope` is the path to these arguments."""
        if (self.least_pixels or 0) > (self.most_pixels or math.inf):
            param = f"{PROCESSOR_PARAM}{scope}.{'min_pixels' if self.min_pixels else 'size.shortest_edge'}"
            raise InvalidRequest(f"{param} must be at most the maximum beside it, {self.most_pixels:.0f}.", param)


class VideoArguments(FrameArguments, ImageArguments):
    pass


class QwenArguments(VideoArguments):
    """Arguments for all media, and over those, the ones for only images or only video."""

    images_kwargs: ImageArguments = ImageArguments()
    videos_kwargs: VideoArguments = VideoArguments()

    def check_order(self) -> None:
        self.check_areas()
        self.images_kwargs.check_areas(".images_kwargs")
        self.videos_kwargs.check_areas(".videos_kwargs")


class Bounds(NamedTuple):
    """The least and the most of an area in pixels."""

    least: float
    most: float

    def as_stored(self, settings: Mapping[str, Any]) -> "Bounds":
        """With a checkpoint's own settings over these, under any of their spellings."""
        size = settings.get("size") or {}
        return self.with_limits(
            settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels"),
            settings.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels"),
        )

    def with_limits(self, least: float | None, most: float | None) -> "Bounds":
        """With those that are given. One that is given alone pushes the other aside, and of two, `most` holds."""
        most = most or max(self.most, least or 0)
        return Bounds(min(least or self.least, most), most)
