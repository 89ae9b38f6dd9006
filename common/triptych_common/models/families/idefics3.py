"""The media processor of Idefics3 and SmolVLM."""

import math
from typing import Annotated

from pydantic import Field, StrictBool, StrictInt

from triptych_common.errors import StartupError
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import Arguments, IoArguments, over_ceiling
from triptych_common.models.families.base import Expansion, MediaProcessor, processor_settings

_LONGEST_EDGE = 4096  # The ceiling of transformers' processor.
_SEPARATOR = "<fake_token_around_image>"
_PLACEHOLDER = "<image>"
WHOLE_IMAGE = f"{_SEPARATOR}<global-img>{_PLACEHOLDER}{_SEPARATOR}"  # The text of the tile that shows all of a picture.


class Edge(Arguments):
    longest_edge: Annotated[StrictInt, Field(ge=1, le=_LONGEST_EDGE)] | None = None


class ImageArguments(Arguments):
    size: Edge = Edge()
    do_image_splitting: StrictBool | None = None


class Idefics3Arguments(ImageArguments):
    images_kwargs: ImageArguments = ImageArguments()


class Idefics3Processor(MediaProcessor):
    """Scales an image, stretches it to a grid of square tiles, and adds one more tile that shows all of it.

    An item's size is that of the scaled image, and its canvas is the grid.
    """

    arguments = Idefics3Arguments

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholders = {Modality.IMAGE: _PLACEHOLDER}
        self.image_processor = processor_settings(checkpoint)
        vision = checkpoint.config.get("vision_config", {})
        self.tile: int = vision.get("image_size", 224)  # A tile's side, in pixels.
        patches_per_side = self.tile // vision.get("patch_size", 32)
        self.tokens_per_tile: int = (patches_per_side // checkpoint.config.get("scale_factor", 2)) ** 2
        self.min_embeddings = self.tokens_per_tile
        self._split: bool = self.image_processor.get("do_image_splitting", True)
        if not isinstance(self._split, bool):
            raise StartupError("the processor's do_image_splitting must be true or false")
        self._edge = stored_edge(self.image_processor.get("size"), self.tile)

    def _take(self, arguments: Idefics3Arguments, io: IoArguments) -> None:
        for scope, layer in {"": arguments, "images_kwargs.": arguments.images_kwargs}.items():
            self._edge = layer.size.longest_edge or self._edge
            if layer.do_image_splitting is not None:
                self._split = layer.do_image_splitting
            if self._server and self._edge > self._server._edge:
                raise over_ceiling(f"{scope}size.longest_edge", f"at most {self._server._edge}")
            if self._server and self._split and not self._server._split:
                raise over_ceiling(f"{scope}do_image_splitting", "false")

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        first = min(self._edge, self.tile) if detail == Detail.LOW else self._edge
        sizes = [Size(*scaled(original, first), split=self._split)]
        for edge in range((first - 1) // self.tile * self.tile, 0, -self.tile):
            size = Size(*scaled(original, edge), split=self._split)
            if self.num_tokens(size) < self.num_tokens(sizes[-1]):
                sizes.append(size)
        return sizes

    def allows(self, original: Size, size: Size) -> bool:
        return size == Size(*size.sides, split=size.split) and all(1 <= side <= _LONGEST_EDGE for side in size.sides)

    def canvas(self, size: Size) -> Size:
        if not (self._split if size.split is None else size.split):
            return Size(self.tile, self.tile)
        long = self._whole_tiles(max(size.sides))
        short = self._whole_tiles(_short_side(size, long))
        return Size(long, short) if size.width >= size.height else Size(short, long)

    def grid(self, size: Size) -> tuple[int, int]:
        """The grid's columns and rows. An image that fits one tile has no grid, only the tile that shows all of it."""
        columns, rows = (side // self.tile for side in self.canvas(size).sides)
        return (columns, rows) if columns * rows > 1 else (0, 0)

    def num_tiles(self, size: Size) -> int:
        return math.prod(self.grid(size)) + 1

    def num_tokens(self, size: Size) -> int:
        return self.num_tiles(size) * self.tokens_per_tile

    def expansion(self, original: Size, size: Size) -> Expansion:
        columns, rows = self.grid(size)
        lines = [
            "".join(f"{_SEPARATOR}<row_{row + 1}_col_{column + 1}>{_PLACEHOLDER}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + ("\n" if lines else "") + WHOLE_IMAGE
        return Expansion(text, [self.tokens_per_tile] * (columns * rows + 1))

    def _whole_tiles(self, pixels: int) -> int:
        """Rounds a side up to a whole number of tiles."""
        return max(1, math.ceil(pixels / self.tile)) * self.tile


def stored_edge(size: object, tile: int) -> int:
    """The long side that a processor's `size` gives a picture."""
    match size:
        case None:
            return 4 * tile
        case {"longest_edge": int(edge)} if 0 < edge <= _LONGEST_EDGE:
            return edge
    raise StartupError(f'the processor\'s size must be {{"longest_edge": N}}, with N up to {_LONGEST_EDGE}')


def _short_side(size: Size, long: int) -> int:
    """The short side that keeps the aspect ratio, computed in transformers' order, as rounding decides some counts."""
    aspect = size.width / size.height
    return int(long / aspect) if size.width >= size.height else int(long * aspect)


def scaled(original: Size, edge: int) -> tuple[int, int]:
    """The sides of the image when its long one is `edge`. The short one is rounded up to an even number."""
    short = _short_side(original, edge)
    short = max(1, short + short % 2)
    return (edge, short) if original.width >= original.height else (short, edge)
