"""The tower of InternVL."""

from collections.abc import Sequence

from triptych_common.media import Size
from triptych_encoder.towers.base import Source
from triptych_encoder.towers.general import GeneralTower, Inputs


class InternVlTower(GeneralTower):
    """A tile is one square of an image's grid, the whole image at that size, or a frame."""

    stacks = True

    def inputs(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Inputs]:
        if size.frames:
            return super().inputs(source, size, numbers)
        return [
            self.image_inputs(tile) for tile in self.grid_tiles(source.picture(), size, self.processor.tile, numbers)
        ]
