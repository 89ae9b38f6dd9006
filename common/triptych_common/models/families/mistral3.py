"""The media processor of Mistral 3 and Pixtral."""

import math
from typing import Annotated

from pydantic import Field, StrictInt

from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import Arguments, IoArguments, over_ceiling
from triptych_common.models.families.base import Expansion
from triptych_common.models.families.general import LOW_SIDE, GeneralProcessor


class Edge(Arguments):
    longest_edge: Annotated[StrictInt, Field(ge=1)] | None = None


class ImageArguments(Arguments):
    size: Edge = Edge()


class Mistral3Arguments(ImageArguments):
    images_kwargs: ImageArguments = ImageArguments()


class Mistral3Processor(GeneralProcessor):
    """Stretches an image to whole cells, each of which gives one embedding. A token ends each row of them."""

    arguments = Mistral3Arguments
    image_token = "[IMG]"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        vision = checkpoint.config.get("vision_config", {})
        merged = checkpoint.config.get("spatial_merge_size", 2 if checkpoint.config["model_type"] == "mistral3" else 1)
        self.cell: int = vision.get("patch_size", 16) * merged  # In pixels.
        self._longest: int = vision.get("image_size", 1024)  # The tower has no positions beyond it.
        size = self.image_settings.get("size") or {}
        self._edge: int = min(size.get("longest_edge", self._longest), self._longest)
        self.image_kwargs = {"do_resize": False}

    def _take(self, arguments: Mistral3Arguments, io: IoArguments) -> None:
        for scope, layer in {"": arguments, "images_kwargs.": arguments.images_kwargs}.items():
            self._edge = layer.size.longest_edge or self._edge
            if self._edge > (ceiling := self._server._edge if self._server else self._longest):
                raise over_ceiling(f"{scope}size.longest_edge", f"at most {ceiling}")

    @property
    def most_tile_pixels(self) -> int:
        return self._edge**2

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        sizes = [self._scaled(original, min(self._edge, LOW_SIDE) if detail == Detail.LOW else self._edge)]
        for edge in range(max(sizes[0].sides) - self.cell, 0, -self.cell):
            if self.num_tokens(size := self._scaled(original, edge)) < self.num_tokens(sizes[-1]):
                sizes.append(size)
        return sizes

    def allows(self, original: Size, size: Size) -> bool:
        sides = range(self.cell, self._edge + self.cell, self.cell)
        return size == Size(*size.sides) and size.width in sides and size.height in sides

    def num_tokens(self, size: Size) -> int:
        return size.width * size.height // self.cell**2

    def expansion(self, original: Size, size: Size) -> Expansion:
        columns, rows = (side // self.cell for side in size.sides)
        text = "[IMG_BREAK]".join([self.placeholders[Modality.IMAGE]] * rows) + "[IMG_END]"
        return Expansion(text, [columns] * rows)

    def _scaled(self, original: Size, edge: int) -> Size:
        ratio = max(1, max(original.sides) / edge)
        width, height = (math.ceil(max(1, int(side / ratio)) / self.cell) * self.cell for side in original.sides)
        return Size(width, height)
