"""The media processors of Qwen2-VL, Qwen2.5-VL and Qwen3-VL.

A cell is the square of pixels that gives one embedding, in an image or in a pair of a video's frames.
"""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from triptych_common.errors import InvalidRequest
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import PROCESSOR_PARAM, IoArguments
from triptych_common.models.families.base import Expansion, Grid, MediaProcessor, processor_settings
from triptych_common.models.families.frames import FrameSampling
from triptych_common.models.families.qwen_arguments import Bounds, ImageArguments, QwenArguments

PAIR = 2  # Frames that the tower takes together.

_START = "<|vision_start|>"
_END = "<|vision_end|>"
_MAX_ASPECT = 200  # transformers refuses a longer image. Here its long side is squeezed.
_LOW_PIXELS = 512 * 512
_SHRINK = 0.9  # From one of a budget's fallbacks to the next.
_LEAST_CELLS = 4
_LEGIBLE_CELLS = 128  # A budget shrinks frames to this before it drops any.


class Qwen2VlProcessor(MediaProcessor):
    """Rounds an image to whole cells near its own resolution, and samples a video's frames in pairs."""

    arguments: ClassVar[type[ImageArguments]] = QwenArguments
    pairs_frames = True
    _VIDEO_BOUNDS = Bounds(128 * 28 * 28, 768 * 28 * 28)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholders = {Modality.IMAGE: "<|image_pad|>", Modality.VIDEO: "<|video_pad|>"}
        self._vision = checkpoint.config.get("vision_config", {})
        self.cell: int = self._vision.get("patch_size", 14) * self._vision.get("spatial_merge_size", 2)  # In pixels.
        self.image_processor = processor_settings(checkpoint)
        self._image_bounds = Bounds(56 * 56, 1280 * 28 * 28).as_stored(self.image_processor)
        video_processor = processor_settings(checkpoint, "video_processor")
        self._frame_bounds = self._VIDEO_BOUNDS.as_stored(video_processor)
        self._sampling = FrameSampling.as_stored(video_processor)

    def _take(self, arguments: QwenArguments, io: IoArguments) -> None:
        if self._server:
            arguments.check_order()
        for layer in (arguments, arguments.images_kwargs):
            self._image_bounds = self._image_bounds.with_limits(layer.least_pixels, layer.most_pixels)
        for layer in (arguments, arguments.videos_kwargs):
            self._take_video_bounds(layer)
        self._sampling = self._sampling.with_arguments(arguments, io.video)

    def _take_video_bounds(self, layer: ImageArguments) -> None:
        self._frame_bounds = self._frame_bounds.with_limits(layer.least_pixels, layer.most_pixels)

    @property
    def largest_side(self) -> int:
        """The side, in pixels, of the largest square that the tower may be given."""
        return max(1, math.isqrt(self._largest_cells)) * self.cell

    @property
    def most_tile_pixels(self) -> int:
        return self._largest_cells * self.cell**2

    @property
    def _largest_cells(self) -> int:
        return int(max(self._image_bounds.most, self._most_pixels(PAIR))) // self.cell**2

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        sizes = [self._wanted_size(original, detail)]
        if self._server:
            self._server._check_ceilings(original, sizes[0], frames_param=self._sampling.param)
        self._add_smaller(sizes, original, _LEGIBLE_CELLS)
        while (frames := sizes[-1].frames) > PAIR:
            sizes.append(replace(sizes[-1], frames=max(1, int(frames * _SHRINK) // PAIR) * PAIR))
        self._add_smaller(sizes, original, _LEAST_CELLS)
        return sizes

    def allows(self, original: Size, size: Size) -> bool:
        own = self._wanted_size(original, Detail.HIGH)
        return (
            size == Size(size.width, size.height, size.frames, original.duration_s)
            and all(side > 0 and side % self.cell == 0 for side in size.sides)
            and self.cells(size) <= max(self.cells(own), self._largest_cells, 1)
            and min(1, own.frames) <= size.frames <= min(original.frames, max(own.frames, self._sampling.ceiling))
        )

    def cells(self, size: Size) -> int:
        """The number of cells in an image, or in one pair of frames."""
        return size.width * size.height // self.cell**2

    def num_tiles(self, size: Size) -> int:
        return _pairs(size)

    def num_tokens(self, size: Size) -> int:
        return self.cells(size) * _pairs(size)

    def frame_pairs(self, original: Size, size: Size) -> list[tuple[int, int]]:
        """The indices of the frames that the tower sees, in pairs. An odd last frame is paired with itself."""
        indices = self._frame_indices(original.frames, size.frames)
        return list(zip(indices[::2], [*indices[1::2], indices[-1]], strict=False))

    def marker(self, modality: Modality, number: int) -> str:
        return _START + self.placeholders[modality] + _END

    def expansion(self, original: Size, size: Size) -> Expansion:
        grid = Grid(self._times(original, size), size.height // self.cell, size.width // self.cell)
        return Expansion(self.placeholders[size.modality], [self.num_tokens(size)], [grid])

    def _wanted_size(self, original: Size, detail: Detail) -> Size:
        """The size before any budget."""
        bounds = self._frame_bounds if original.frames else self._image_bounds
        if detail == Detail.LOW:
            bounds = bounds.with_limits(None, min(bounds.most, _LOW_PIXELS))
        return self._video_size(original, bounds) if original.frames else self._resized(original, bounds)

    def _check_ceilings(self, original: Size, size: Size, frames_param: str) -> None:
        """Refuses a request's size if it is beyond these settings, and also beyond their own size for the item."""
        own = self._wanted_size(original, Detail.HIGH)
        self._sampling.check_ceiling(original, size.frames, frames_param)
        most_pixels = int(self._most_pixels(size.frames))
        is_within_own = self.cells(size) <= self.cells(own) and self.num_tokens(size) <= self.num_tokens(own)
        if self.cells(size) > max(1, most_pixels // self.cell**2) and not is_within_own:
            raise InvalidRequest(
                f"{PROCESSOR_PARAM} would scale a {original.width}×{original.height} {size.modality} to "
                f"{size.width}×{size.height}, but this server's ceiling is {most_pixels:,} pixels "
                "(--mm-processor-kwargs).",
                PROCESSOR_PARAM,
            )

    def _most_pixels(self, frames: int) -> float:
        """The ceiling on an image, which has no frames, or on each of that many frames."""
        return self._frame_bounds.most if frames else self._image_bounds.most

    def _frame_indices(self, total: int, count: int) -> list[int]:
        return [i * total // count for i in range(count)]

    def _times(self, original: Size, size: Size) -> list[int]:
        """Each pair's position on the time axis."""
        return list(range(_pairs(size)))

    def _video_size(self, original: Size, bounds: Bounds) -> Size:
        """Frames are sampled in whole pairs: by a rate never more, and by a number the nearest."""
        frames = self._sampling.count(original)
        if not self._sampling.takes_all:
            pairs = frames // PAIR if self._sampling.by_rate else min(round(frames / PAIR), original.frames // PAIR)
            frames = pairs * PAIR or 1
        return replace(self._resized(original, bounds), frames=frames, duration_s=original.duration_s)

    def _resized(self, original: Size, bounds: Bounds, frames: int = 1) -> Size:
        """The size rounded to whole cells, and scaled if that is needed to bring frames × area within the bounds."""
        cell = self.cell
        sides = [min(side, _MAX_ASPECT * min(original.sides)) for side in original.sides]
        cells = [round(side / cell) for side in sides]
        pixels = frames * math.prod(sides)
        if frames * math.prod(cells) * cell**2 > bounds.most:
            cells = [max(1, math.floor(side / math.sqrt(pixels / bounds.most) / cell)) for side in sides]
        elif frames * math.prod(cells) * cell**2 < bounds.least:
            cells = [math.ceil(side * math.sqrt(bounds.least / pixels) / cell) for side in sides]
        return Size(cells[0] * cell, cells[1] * cell)

    def _add_smaller(self, sizes: list[Size], original: Size, least_cells: int) -> None:
        """Appends ever smaller sizes of about the original's shape, until one has at most `least_cells` cells."""
        aspect = original.width / original.height
        while (cells := self.cells(sizes[-1])) > least_cells:
            most = max(least_cells, int(cells * _SHRINK))
            short = max(1, round(math.sqrt(most / max(aspect, 1 / aspect))))
            short -= short * short > most
            long = min(most // short, math.ceil(short * max(aspect, 1 / aspect)))
            columns, rows = (long, short) if aspect >= 1 else (short, long)
            sizes.append(replace(sizes[-1], width=columns * self.cell, height=rows * self.cell))


class Qwen25VlProcessor(Qwen2VlProcessor):
    """Qwen2-VL's processor, except that a pair's position on the time axis follows its time in the video."""

    def _times(self, original: Size, size: Size) -> list[int]:
        if not size.frames:
            return [0]
        pair_s = np.float32(PAIR / (size.frames / original.frames * _frame_rate(original)))  # As the model rounds it.
        step = np.float32(self._vision.get("tokens_per_second", 4)) * pair_s
        return [int(time) for time in np.arange(_pairs(size), dtype=np.float32) * step]


class Qwen3VlProcessor(Qwen2VlProcessor):
    """Qwen2-VL's processor, except for video.

    `size` bounds all of a video's frames together. Each pair is placed like an image, after its time as text.
    """

    _VIDEO_BOUNDS = Bounds(128 * 32 * 32, 768 * 32 * 32)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._video_bounds = self._frame_bounds  # What the checkpoint states is for all frames together.
        self._frame_bounds = Bounds(0, math.inf)

    def _take_video_bounds(self, layer: ImageArguments) -> None:
        if isinstance(layer, QwenArguments) and not self._server:  # The flag's top-level `size` is for each frame.
            super()._take_video_bounds(layer)
        else:
            self._frame_bounds = self._frame_bounds.with_limits(layer.min_pixels, layer.max_pixels)
            self._video_bounds = self._video_bounds.with_limits(layer.size.shortest_edge, layer.size.longest_edge)

    def unwrap(self, prompt: str) -> str:
        return prompt.replace(self.marker(Modality.VIDEO, 0), self.placeholders[Modality.VIDEO])

    def expansion(self, original: Size, size: Size) -> Expansion:
        if not size.frames:
            return super().expansion(original, size)
        rate = _frame_rate(original)
        marker = self.marker(Modality.VIDEO, 0)
        stamps = [f"<{(a / rate + b / rate) / 2:.1f} seconds>{marker}" for a, b in self.frame_pairs(original, size)]
        grid = Grid([0], size.height // self.cell, size.width // self.cell)
        return Expansion("".join(stamps), [self.cells(size)] * len(stamps), [grid] * len(stamps))

    def _most_pixels(self, frames: int) -> float:
        most = super()._most_pixels(frames)
        return min(most, self._video_bounds.most / (frames + frames % PAIR)) if frames else most

    def _frame_indices(self, total: int, count: int) -> list[int]:
        return [int(index) for index in np.linspace(0, total - 1, count).round()]

    def _video_size(self, original: Size, bounds: Bounds) -> Size:
        frames = self._sampling.count(original)
        padded = frames + frames % PAIR
        scale = max(1, *(self.cell / side for side in original.sides))  # Makes each side at least one cell.
        whole = Bounds(
            max(self._video_bounds.least, bounds.least * padded), min(self._video_bounds.most, bounds.most * padded)
        )
        size = self._resized(Size(int(original.width * scale), int(original.height * scale)), whole, padded)
        return replace(size, frames=frames, duration_s=original.duration_s)


def _pairs(size: Size) -> int:
    """The number of pairs of frames. An image counts as one."""
    return max(1, -(-size.frames // PAIR))


def _frame_rate(video: Size) -> float:
    """Frames a second, rounded back to the nominal rate, since the last bit can decide how a time is written."""
    return round(video.frames / video.duration_s, 9)
