"""The `mm_processor_kwargs` of the Qwen-VL models, and the settings that they change: bounds on area, and sampling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field, StrictBool, StrictFloat, StrictInt, field_validator

from triptych_common.errors import InvalidRequest
from triptych_common.media import Size
from triptych_common.models.families.arguments import IO_PARAM, PROCESSOR_PARAM, Amount, Arguments, VideoIo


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


class VideoArguments(ImageArguments):
    fps: Annotated[StrictFloat, Field(gt=0, allow_inf_nan=False)] | None = None
    num_frames: Annotated[StrictInt, Field(ge=1, le=10**15)] | None = None
    min_frames: Amount | None = None
    max_frames: Amount | None = None
    do_sample_frames: StrictBool | None = None

    @field_validator("fps", mode="before")
    @classmethod
    def _one_rate(cls, fps: Any) -> Any:
        """qwen-vl-utils gives a list, with a rate for each video."""
        if not isinstance(fps, list):
            return fps
        if any(each != fps[0] for each in fps):
            raise ValueError("Input should be one rate for all of the request's videos")
        return fps[0] if fps else None


class QwenArguments(VideoArguments):
    """Arguments for all media, and over those, the ones for only images or only video."""

    images_kwargs: ImageArguments = ImageArguments()
    videos_kwargs: VideoArguments = VideoArguments()

    def check_order(self) -> None:
        """Refuses a minimum that stands beside a lower maximum."""
        for scope, layer in {
            "": self,
            ".images_kwargs": self.images_kwargs,
            ".videos_kwargs": self.videos_kwargs,
        }.items():
            if (layer.least_pixels or 0) > (layer.most_pixels or math.inf):
                param = f"{PROCESSOR_PARAM}{scope}.{'min_pixels' if layer.min_pixels else 'size.shortest_edge'}"
                raise InvalidRequest(f"{param} must be at most the maximum beside it, {layer.most_pixels:.0f}.", param)


class Bounds(NamedTuple):
    """The least and the most of an area in pixels, or of a number of frames."""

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


@dataclass(frozen=True)
class FrameSampling:
    """How many of a video's frames the model sees."""

    fps: float = 2.0
    min_frames: float = 4
    max_frames: float = 768
    num_frames: int | None = None  # With `by_rate`, only a limit.
    by_rate: bool = True
    takes_all: bool = False
    param: str = PROCESSOR_PARAM  # The field that last changed it.

    @classmethod
    def as_stored(cls, settings: Mapping[str, Any]) -> "FrameSampling":
        return cls(**{name: settings[name] for name in ("fps", "min_frames", "max_frames") if settings.get(name)})

    @property
    def ceiling(self) -> int:
        """The most frames that a request may ask for."""
        return int(max(self.max_frames, self.num_frames or 0))

    def count(self, video: Size) -> int:
        if self.takes_all:
            return video.frames
        by_rate = min(max(video.duration_s * self.fps, self.min_frames), self.max_frames) if self.by_rate else math.inf
        return max(1, int(min(by_rate, self.num_frames or math.inf, video.frames)))

    def with_arguments(self, arguments: QwenArguments, io: VideoIo) -> "FrameSampling":
        """A number of frames replaces an earlier rate, and the reverse. Of two given at once, the lower holds."""

        def given(name: str) -> Any:
            own = getattr(arguments.videos_kwargs, name) or getattr(arguments, name)
            return min((value for value in (own, getattr(io, name)) if value and value > 0), default=None)

        fps, num_frames, min_frames, max_frames = map(given, ("fps", "num_frames", "min_frames", "max_frames"))
        sampling = self
        if fps or num_frames or min_frames or max_frames or io.num_frames:
            least, most = Bounds(self.min_frames, self.max_frames).with_limits(min_frames, max_frames)
            by_rate = bool(fps) or not num_frames
            param = f"{IO_PARAM}.video" if io.model_fields_set else PROCESSOR_PARAM
            sampling = FrameSampling(fps or self.fps, least, most, num_frames, by_rate, param=param)
        for samples in (arguments.do_sample_frames, arguments.videos_kwargs.do_sample_frames):
            if samples is not None:
                sampling = replace(
                    sampling, takes_all=not samples, param=sampling.param if samples else PROCESSOR_PARAM
                )
        return sampling
