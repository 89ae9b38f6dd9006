"""The general tower for models that encode the squares of an image's grid one by one."""

from collections.abc import Sequence

from triptych_common.media import Size
from triptych_encoder.towers.base import Source
from triptych_encoder.towers.general.tower import GeneralTower, Inputs


class GridTower(GeneralTower):
    """Stretches an image to its size, and cuts that into the processor's `tile` in reading order.

    A tile after those shows the whole image. A video's tiles are its frames.
    """

    stacks = True

    def inputs(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Inputs]:
        if size.frames:
            return super().inputs(source, size, numbers)
        tile = self.processor.tile
        picture = source.picture()
        stretched = self.resized(picture, size)
        corners = [(x, y) for y in range(0, size.height, tile.height) for x in range(0, size.width, tile.width)]
        boxes = [(x, y, x + tile.width, y + tile.height) for x, y in corners]
        squares = (stretched.crop(boxes[n]) if n < len(boxes) else self.resized(picture, tile) for n in numbers)
        return [self.image_inputs(square) for square in squares]
