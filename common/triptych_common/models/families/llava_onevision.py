"""The media processor of LLaVA-OneVision."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.general import GeneralVideoProcessor, bounded

_USUAL_GRIDS = [(384, 384), (2304, 2304)]  # The smallest and the largest.


class OnevisionProcessor(GeneralVideoProcessor):
    """Shows a prompt's only image whole and as a grid of crops. One of several is only padded to a square.

    The size of such an image has `split` false.
    """

    _splits = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._crop_tokens: int = self.settings.get("num_image_tokens") or 729
        self.frame_tokens = self.min_embeddings = math.ceil(math.isqrt(self._crop_tokens) / 2) ** 2
        self.closing_tokens = 1  # The embedding that also ends each of an image's rows.

    @property
    def most_tile_pixels(self) -> int:
        """The largest grid, and the whole image in a crop, which is the smallest."""
        areas = [math.prod(sides) for sides in self.image_settings.get("image_grid_pinpoints") or _USUAL_GRIDS]
        return max(areas) + min(areas)

    def among(self, originals: Sequence[Size]) -> Self:
        processor = copy.copy(self)
        processor._splits = sum(original.modality == Modality.IMAGE for original in originals) == 1
        return processor

    def image_sizes(self, original: Size, detail: Detail) -> list[Size]:
        unsplit = replace(bounded(original), split=False)
        return [*super().image_sizes(original, detail), unsplit] if self._splits and detail != Detail.LOW else [unsplit]

    def image_allows(self, original: Size, size: Size) -> bool:
        return not size.split and super().image_allows(original, replace(size, split=None))

    def image_tile_tokens(self, size: Size) -> list[int]:
        return [self._crop_tokens + 1] if size.split is False else super().image_tile_tokens(size)

    def num_encoded_tokens(self, size: Size) -> int:
        crops = math.prod(self.canvas(size).sides) // math.prod(self.tile.sides)
        return self._crop_tokens * (size.frames or crops + (size.split is None))

    def canvas(self, size: Size) -> Size:
        """Of a split image: the smallest of the grids that keep the most of its pixels."""

        def loss(grid: Size) -> tuple[int, int]:
            scale = min(grid.width / size.width, grid.height / size.height)
            kept = min(int(size.width * scale) * int(size.height * scale), size.width * size.height)
            return -kept, grid.width * grid.height

        if size.frames or size.split is False:
            return size if size.frames else self.tile
        return min(
            (Size(width, height) for height, width in self.pretrained.image_processor.image_grid_pinpoints), key=loss
        )
