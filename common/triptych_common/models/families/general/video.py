"""The media processor for a family on the general tower that sees a video as separate frames of one size."""

from dataclasses import replace
from typing import ClassVar

from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import IoArguments
from triptych_common.models.families.frames import LOW_FRAMES, FrameArguments, FrameSampling, ever_fewer
from triptych_common.models.families.general.images import GeneralProcessor

_MAX_FRAMES = 32


class VideoArguments(FrameArguments):
    videos_kwargs: FrameArguments = FrameArguments()


class GeneralVideoProcessor(GeneralProcessor):
    """Each sampled frame is one tile, so a budget can only drop frames. The methods named `image_…` are for images."""

    arguments: ClassVar[type[VideoArguments]] = VideoArguments
    frame_tokens: int
    closing_tokens = 0  # Embeddings after the last frame's.

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholders = {**self.placeholders, Modality.VIDEO: self.settings.get("video_token", "<video>")}
        sides = self.image_settings.get("size") or {}
        self.tile = Size(sides.get("width", 384), sides.get("height", 384))  # What the tower takes at a time.
        self._sampling = FrameSampling(max_frames=_MAX_FRAMES)

    def _take(self, arguments: VideoArguments, io: IoArguments) -> None:
        self._sampling = self._sampling.with_arguments(arguments, io.video)

    def image_sizes(self, original: Size, detail: Detail) -> list[Size]:
        return super().sizes(original, detail)

    def image_allows(self, original: Size, size: Size) -> bool:
        return super().allows(original, size)

    def image_tile_tokens(self, size: Size) -> list[int]:
        return [super().num_tokens(size)]

    def frame_indices(self, original: Size, size: Size) -> list[int]:
        return [number * original.frames // size.frames for number in range(size.frames)]

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        if not original.frames:
            return self.image_sizes(original, detail)
        frames = self._sampling.count(original)
        if self._server:
            self._server._sampling.check_ceiling(original, frames, self._sampling.param)
        if detail == Detail.LOW:
            frames = min(frames, LOW_FRAMES)
        return [replace(self.tile, frames=count, duration_s=original.duration_s) for count in ever_fewer(frames)]

    def allows(self, original: Size, size: Size) -> bool:
        if not original.frames:
            return self.image_allows(original, size)
        most = min(original.frames, max(self._sampling.count(original), self._sampling.ceiling))
        return 0 < size.frames <= most and size == Size(*self.tile.sides, size.frames, original.duration_s)

    def tile_tokens(self, size: Size) -> list[int]:
        if not size.frames:
            return self.image_tile_tokens(size)
        return [self.frame_tokens] * (size.frames - 1) + [self.frame_tokens + self.closing_tokens]

    def num_tiles(self, size: Size) -> int:
        return len(self.tile_tokens(size))

    def num_tokens(self, size: Size) -> int:
        return sum(self.tile_tokens(size))
