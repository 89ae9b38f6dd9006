"""The media processors of Qwen2-VL, Qwen2.5-VL and Qwen3-VL.

A cell is the square of pixels that gives one embedding, in an image or in a pair of a video's frames.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from triptych_common.errors import StartupError
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.base import Expansion, Grid, MediaProcessor, check_overrides, processor_settings

PAIR = 2  # Frames that the tower takes together.

_START = "<|vision_start|>"
_END = "<|vision_end|>"
_MAX_ASPECT = 200  # transformers refuses a longer image. Here its long side is squeezed.
_LOW_PIXELS = 512 * 512
_SHRINK = 0.9  # From one of a budget's fallbacks to the next.
_LEAST_CELLS = 4
_LEGIBLE_CELLS = 128  # A budget shrinks frames to this before it drops any.
_SAMPLING = {"fps": 2.0, "min_frames": 4, "max_frames": 768}


class _Bounds(NamedTuple):
    """The least and the most area, in pixels."""

    least: float
    most: float


def _bounds(default: _Bounds, *layers: Mapping[str, Any]) -> _Bounds:
    """Reads bounds from layers of settings, under any of their spellings. A later layer overrides an earlier one."""
    least, most = default
    for layer in layers:
        size = layer.get("size") or {}
        least = layer.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or least
        most = layer.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or most
    return _Bounds(min(least, most), most)


def _check_numbers(overrides: Mapping[str, Any]) -> None:
    """Refuses --mm-processor-kwargs whose values are not positive numbers."""
    size = overrides.get("size", {})
    if not isinstance(size, dict):
        raise StartupError('--mm-processor-kwargs: size must be like {"shortest_edge": N, "longest_edge": N}')
    check_overrides(size, "shortest_edge", "longest_edge")
    for name, value in {**overrides, **size}.items():
        if name != "size" and not (type(value) in (int, float) and 0 < value < math.inf):
            raise StartupError(f"--mm-processor-kwargs: {name} must be a number above 0")


class Qwen2VlProcessor(MediaProcessor):
    """Rounds an image to whole cells near its own resolution, and samples a video's frames in pairs."""

    _VIDEO_BOUNDS = _Bounds(128 * 28 * 28, 768 * 28 * 28)

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        check_overrides(overrides, "min_pixels", "max_pixels", "size", *_SAMPLING)
        _check_numbers(overrides)
        self.placeholders = {Modality.IMAGE: "<|image_pad|>", Modality.VIDEO: "<|video_pad|>"}
        self._vision = checkpoint.config.get("vision_config", {})
        self.cell: int = self._vision.get("patch_size", 14) * self._vision.get("spatial_merge_size", 2)  # In pixels.
        self.image_processor = processor_settings(checkpoint)
        self._image_bounds = _bounds(_Bounds(56 * 56, 1280 * 28 * 28), self.image_processor, overrides)
        video_processor = processor_settings(checkpoint, "video_processor")
        self._video_bounds = _bounds(self._VIDEO_BOUNDS, video_processor)
        self._frame_bounds = _bounds(self._default_frame_bounds(), overrides)
        self._sampling = {key: overrides.get(key) or video_processor.get(key) or n for key, n in _SAMPLING.items()}

    @property
    def largest_side(self) -> int:
        """The side, in pixels, of the largest square that the tower may be given."""
        pixels = max(self._image_bounds.most, min(self._frame_bounds.most, self._video_bounds.most / PAIR))
        return max(1, math.isqrt(int(pixels)) // self.cell) * self.cell

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        least, most = self._frame_bounds if original.frames else self._image_bounds
        most = min(most, _LOW_PIXELS) if detail == Detail.LOW else most
        bounds = _Bounds(min(least, most), most)
        sizes = [self._video_size(original, bounds) if original.frames else self._resized(original, bounds)]
        self._add_smaller(sizes, original, _LEGIBLE_CELLS)
        while (frames := sizes[-1].frames) > PAIR:
            sizes.append(replace(sizes[-1], frames=max(1, int(frames * _SHRINK) // PAIR) * PAIR))
        self._add_smaller(sizes, original, _LEAST_CELLS)
        return sizes

    def allows(self, original: Size, size: Size) -> bool:
        largest = self.sizes(original, Detail.HIGH)[0]
        return (
            size == Size(size.width, size.height, size.frames, original.duration_s)
            and all(side > 0 and side % self.cell == 0 for side in size.sides)
            and self.cells(size) <= max(self.cells(largest), (self.largest_side // self.cell) ** 2)
            and min(1, largest.frames) <= size.frames <= largest.frames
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

    def _default_frame_bounds(self) -> _Bounds:
        """The bounds on one frame, unless --mm-processor-kwargs sets others."""
        return self._video_bounds

    def _frame_count(self, original: Size) -> int:
        """The number of frames to sample from a video."""
        fps, least, most = self._sampling.values()
        return max(1, int(min(max(original.duration_s * fps, least), most, original.frames)))

    def _frame_indices(self, total: int, count: int) -> list[int]:
        return [i * total // count for i in range(count)]

    def _times(self, original: Size, size: Size) -> list[int]:
        """Each pair's position on the time axis."""
        return list(range(_pairs(size)))

    def _video_size(self, original: Size, bounds: _Bounds) -> Size:
        frames = self._frame_count(original) // PAIR * PAIR or 1
        return replace(self._resized(original, bounds), frames=frames, duration_s=original.duration_s)

    def _resized(self, original: Size, bounds: _Bounds, frames: int = 1) -> Size:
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

    The bounds apply to all of a video's frames together. Each pair is placed like an image, after its time as text.
    """

    _VIDEO_BOUNDS = _Bounds(128 * 32 * 32, 768 * 32 * 32)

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

    def _default_frame_bounds(self) -> _Bounds:
        return _Bounds(0, math.inf)

    def _frame_indices(self, total: int, count: int) -> list[int]:
        return [int(index) for index in np.linspace(0, total - 1, count).round()]

    def _video_size(self, original: Size, bounds: _Bounds) -> Size:
        frames = self._frame_count(original)
        padded = frames + frames % PAIR
        scale = max(1, *(self.cell / side for side in original.sides))  # Makes each side at least one cell.
        whole = _Bounds(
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
