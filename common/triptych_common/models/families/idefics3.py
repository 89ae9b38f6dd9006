"""Idefics3 and SmolVLM: an image is scaled, stretched to whole tiles and cut up, with a tile of the whole."""

import math
from collections.abc import Mapping
from typing import Any

from triptych_common.errors import StartupError
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.base import Expansion, MediaProcessor, check_overrides, processor_settings

_LONGEST_EDGE = 4096  # The processor's own ceiling.
_FRAME, _SLOT = "<fake_token_around_image>", "<image>"


class Idefics3Processor(MediaProcessor):
    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        check_overrides(overrides, "size", "do_image_splitting")
        self.placeholders = {Modality.IMAGE: _SLOT}
        self.image_processor: dict[str, Any] = {**processor_settings(checkpoint), **overrides}
        vision = checkpoint.config.get("vision_config", {})
        self.tile: int = vision.get("image_size", 224)
        self.tokens_per_tile: int = (
            self.tile // vision.get("patch_size", 32) // checkpoint.config.get("scale_factor", 2)
        ) ** 2
        self.min_embeddings = self.tokens_per_tile
        self.splits: bool = self.image_processor.get("do_image_splitting", True)
        match self.image_processor.get("size", {"longest_edge": 4 * self.tile}):
            case {"longest_edge": int(edge)} if 0 < edge <= _LONGEST_EDGE:
                self._edge = edge
            case _:
                raise StartupError(f'the processor\'s size must be {{"longest_edge": N}}, with N up to {_LONGEST_EDGE}')

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        first = min(self._edge, self.tile) if detail == Detail.LOW else self._edge
        sizes = [_scaled(original, first)]
        for edge in range((first - 1) // self.tile * self.tile, 0, -self.tile):
            if self.num_tokens(size := _scaled(original, edge)) < self.num_tokens(sizes[-1]):
                sizes.append(size)
        return sizes

    def allows(self, original: Size, size: Size) -> bool:
        return size == Size(*size.sides) and all(1 <= side <= _LONGEST_EDGE for side in size.sides)

    def canvas(self, size: Size) -> Size:
        if not self.splits:
            return Size(self.tile, self.tile)
        long = self._whole_tiles(max(size.sides))
        short = self._whole_tiles(_short_side(size, long))
        return Size(long, short) if size.width >= size.height else Size(short, long)

    def grid(self, size: Size) -> tuple[int, int]:
        """Columns and rows of tiles before the tile of the whole. An image of one tile has none."""
        columns, rows = (side // self.tile for side in self.canvas(size).sides)
        return (columns, rows) if columns * rows > 1 else (0, 0)

    def num_tokens(self, size: Size) -> int:
        return (math.prod(self.grid(size)) + 1) * self.tokens_per_tile

    def expansion(self, original: Size, size: Size) -> Expansion:
        columns, rows = self.grid(size)
        lines = [
            "".join(f"{_FRAME}<row_{row + 1}_col_{column + 1}>{_SLOT}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + ("\n" if lines else "") + f"{_FRAME}<global-img>{_SLOT}{_FRAME}"
        return Expansion(text, [self.tokens_per_tile] * (columns * rows + 1))

    def _whole_tiles(self, pixels: int) -> int:
        return max(1, math.ceil(pixels / self.tile)) * self.tile


def _short_side(size: Size, long: int) -> int:
    """In the processor's order of operations, whose rounding decides some counts."""
    aspect = size.width / size.height
    return int(long / aspect) if size.width >= size.height else int(long * aspect)


def _scaled(original: Size, edge: int) -> Size:
    short = _short_side(original, edge)
    short = max(1, short + short % 2)
    return Size(edge, short) if original.width >= original.height else Size(short, edge)
