"""Which of a video's frames a model sees, and the arguments that change that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field, StrictBool, StrictFloat, StrictInt, field_validator

from triptych_common.errors import InvalidRequest
from triptych_common.media import Size
from triptych_common.models.families.arguments import IO_PARAM, PROCESSOR_PARAM, Amount, Arguments, VideoIo

LOW_FRAMES = 8  # For `detail: "low"`, where each frame has one size.
_SHRINK = 0.9  # From one of a budget's fallbacks to the next.


def ever_fewer(frames: int) -> list[int]:
    """That number of frames, and then those to which a budget may fall back, down to one."""
    counts = [frames]
    while counts[-1] > 1:
        counts.append(int(counts[-1] * _SHRINK))
    return counts


class FrameArguments(Arguments):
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

    def check_ceiling(self, video: Size, frames: int, param: str) -> None:
        """Refuses a request for more frames than these settings, which are the server's, allow."""
        if frames > (most := max(self.count(video), self.ceiling)):
            raise InvalidRequest(
                f"{param} asks for {frames} frames of a video, but this server's ceiling is {most} "
                "(max_frames in --mm-processor-kwargs).",
                param,
            )

    def with_arguments(self, arguments: Any, io: VideoIo) -> "FrameSampling":
        """A number of frames replaces an earlier rate, and the reverse. Of two given at once, the lower holds.

        `arguments` are FrameArguments, with more of those in `videos_kwargs`.
        """

        def given(name: str) -> Any:
            own = getattr(arguments.videos_kwargs, name) or getattr(arguments, name)
            return min((value for value in (own, getattr(io, name)) if value and value > 0), default=None)

        fps, num_frames, min_frames, max_frames = map(given, ("fps", "num_frames", "min_frames", "max_frames"))
        sampling = self
        if fps or num_frames or min_frames or max_frames or io.num_frames:
            most = max_frames or max(self.max_frames, min_frames or 0)
            least = min(min_frames or self.min_frames, most)
            by_rate = bool(fps) or not num_frames
            param = f"{IO_PARAM}.video" if io.model_fields_set else PROCESSOR_PARAM
            sampling = FrameSampling(fps or self.fps, least, most, num_frames, by_rate, param=param)
        for samples in (arguments.do_sample_frames, arguments.videos_kwargs.do_sample_frames):
            if samples is not None:
                sampling = replace(
                    sampling, takes_all=not samples, param=sampling.param if samples else PROCESSOR_PARAM
                )
        return sampling
