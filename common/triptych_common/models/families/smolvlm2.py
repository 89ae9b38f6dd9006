"""The media processor of SmolVLM2, which is Idefics3's with video."""

from dataclasses import replace
from datetime import timedelta
from fractions import Fraction
from typing import Any

import numpy as np

from triptych_common.errors import StartupError
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import IoArguments, over_ceiling
from triptych_common.models.families.base import Expansion, processor_settings
from triptych_common.models.families.frames import LOW_FRAMES, FrameArguments, FrameSampling, ever_fewer
from triptych_common.models.families.idefics3 import (
    WHOLE_IMAGE,
    Edge,
    Idefics3Arguments,
    Idefics3Processor,
    scaled,
    stored_edge,
)
from triptych_common.models.families.number_words import in_words

_MARGIN_S = 1  # Left out at each end of a long video.
_RATE_DENOMINATOR = 1001  # Of NTSC's frame rates.


class VideoArguments(FrameArguments):
    size: Edge = Edge()


class SmolVlm2Arguments(Idefics3Arguments, FrameArguments):
    videos_kwargs: VideoArguments = VideoArguments()


class SmolVlm2Processor(Idefics3Processor):
    """Each of a video's sampled frames is one tile, after its time as text. A sentence introduces them.

    A video's size is that to which a frame is scaled before it is squeezed into its tile.
    """

    arguments = SmolVlm2Arguments

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholders = dict.fromkeys((Modality.IMAGE, Modality.VIDEO), self.placeholders[Modality.IMAGE])
        self.video_processor = processor_settings(checkpoint, "video_processor")
        self._sampling = _stored_sampling(self.video_processor)
        older = self.video_processor.get("video_sampling") or {}
        self._frame_edge = stored_edge(self.video_processor.get("size") or older.get("video_size"), self.tile)

    def _take(self, arguments: Any, io: IoArguments) -> None:
        super()._take(arguments, io)
        self._frame_edge = arguments.size.longest_edge or self._frame_edge
        if edge := arguments.videos_kwargs.size.longest_edge:
            self._frame_edge = edge
            if self._server and edge > self._server._frame_edge:
                raise over_ceiling("videos_kwargs.size.longest_edge", f"at most {self._server._frame_edge}")
        limits = _as_limit(arguments).model_copy(update={"videos_kwargs": _as_limit(arguments.videos_kwargs)})
        self._sampling = self._sampling.with_arguments(limits, io.video)

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        if not original.frames:
            return super().sizes(original, detail)
        size = self._sampled(original)
        if detail == Detail.LOW:
            size = replace(size, frames=min(size.frames, LOW_FRAMES))
        if self._server:
            self._server._sampling.check_ceiling(original, size.frames, self._sampling.param)
        return [replace(size, frames=count) for count in ever_fewer(size.frames)]

    def allows(self, original: Size, size: Size) -> bool:
        if not original.frames:
            return super().allows(original, size)
        most = max(self._sampling.ceiling, self._sampling.count(original))
        return (
            super().allows(original, Size(*size.sides))
            and replace(size, frames_before=0, frames_after=0) == Size(*size.sides, size.frames, original.duration_s)
            and 1 <= size.frames <= min(most, original.frames - size.frames_before - size.frames_after)
        )

    def canvas(self, size: Size) -> Size:
        return Size(self.tile, self.tile, size.frames, size.duration_s) if size.frames else super().canvas(size)

    def num_tiles(self, size: Size) -> int:
        return size.frames or super().num_tiles(size)

    def frame_indices(self, original: Size, size: Size) -> list[int]:
        """The frames that the tower sees."""
        last = original.frames - 1 - size.frames_after
        return [int(index) for index in np.linspace(size.frames_before, last, size.frames, dtype=int)]

    def expansion(self, original: Size, size: Size) -> Expansion:
        if not size.frames:
            return super().expansion(original, size)
        rate = _frame_rate(original)
        length = timedelta(seconds=int(original.frames / rate))
        count = in_words(size.frames)
        text = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        for index in self.frame_indices(original, size):
            minutes, seconds = divmod(int(index / rate), 60)
            text += f"\nFrame from {minutes:02}:{seconds:02}:{WHOLE_IMAGE}"
        return Expansion(text + "\n\n", [self.tokens_per_tile] * size.frames)

    def _sampled(self, video: Size) -> Size:
        """The size before `detail` and any budget."""
        sampling = self._sampling
        size = Size(*scaled(video, self._frame_edge), sampling.count(video), video.duration_s)
        if sampling.takes_all or not sampling.by_rate:
            return size
        rate = _frame_rate(video)
        duration_s = video.frames / rate
        if duration_s - 2 * _MARGIN_S > sampling.max_frames * sampling.fps:  # A product, as its makers wrote it.
            first = int(_MARGIN_S * rate)
            last = min(int(video.frames - _MARGIN_S * rate), video.frames - 1)
            if first < last:
                size = replace(size, frames_before=first, frames_after=video.frames - 1 - last)
        wanted = min(max(round(sampling.fps * duration_s), sampling.min_frames), sampling.max_frames)
        there = video.frames - size.frames_before - size.frames_after
        return replace(size, frames=int(min(wanted, sampling.num_frames or there, there)))


def _stored_sampling(settings: dict[str, Any]) -> FrameSampling:
    """The releases have `video_sampling`. transformers saves its values under other names too."""
    older = settings.get("video_sampling") or {}
    fps = older.get("fps") or settings.get("fps") or 1
    max_frames = older.get("max_frames") or settings.get("num_frames") or 64
    if not (isinstance(fps, int | float) and isinstance(max_frames, int) and min(fps, max_frames) > 0):
        raise StartupError("the processor's video_sampling must have a positive fps and max_frames")
    return FrameSampling(fps, min_frames=1, max_frames=max_frames)


def _as_limit(arguments: Any) -> Any:
    """For this processor, `num_frames` is the most frames that its rate may give."""
    limits = [limit for limit in (arguments.num_frames, arguments.max_frames) if limit]
    return arguments.model_copy(update={"num_frames": None, "max_frames": min(limits, default=None)})


def _frame_rate(video: Size) -> float:
    """Frames a second, rounded back to the nominal rate, since the last bit can decide which second a frame is in."""
    rate = video.frames / video.duration_s
    return float(Fraction(rate).limit_denominator(_RATE_DENOMINATOR)) or rate
