"""The media processor of Llama 3.2 Vision."""

import math
from typing import Annotated

from pydantic import Field, StrictInt

from triptych_common.errors import StartupError
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import Arguments, IoArguments, over_ceiling
from triptych_common.models.families.base import MediaProcessor, processor_settings


class ImageArguments(Arguments):
    max_image_tiles: Annotated[StrictInt, Field(ge=1)] | None = None


class MllamaArguments(ImageArguments):
    images_kwargs: ImageArguments = ImageArguments()


class MllamaProcessor(MediaProcessor):
    """Fits an image into a canvas of square tiles, whose embeddings the decoder cross-attends to.

    An item's size is that canvas. The tower pads it to `max_tiles` tiles, but only its own give embeddings.
    """

    arguments = MllamaArguments
    cross_attends = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        vision = checkpoint.config.get("vision_config", {})
        self.placeholders = {Modality.IMAGE: "<|image|>"}
        self.image_processor = processor_settings(checkpoint)
        self.tile: int = vision.get("image_size", 448)  # A tile's side, in pixels.
        self.max_tiles: int = vision.get("max_num_tiles", 4)
        self._max_image_tiles = self.max_tiles  # Of one image, before the padding.
        self.tokens_per_tile: int = (self.tile // vision.get("patch_size", 14)) ** 2 + 1  # With a class token.
        self.min_embeddings = self.tokens_per_tile
        self.canvases = [  # In the order of the tower's aspect ratio embeddings.
            Size(columns * self.tile, rows * self.tile)
            for rows in range(1, self.max_tiles + 1)
            for columns in range(1, self.max_tiles // rows + 1)
        ]

    def _take(self, arguments: MllamaArguments, io: IoArguments) -> None:
        for scope, layer in {"": arguments, "images_kwargs.": arguments.images_kwargs}.items():
            self._max_image_tiles = layer.max_image_tiles or self._max_image_tiles
            if self._server and self._max_image_tiles > self._server._max_image_tiles:
                raise over_ceiling(f"{scope}max_image_tiles", f"at most {self._server._max_image_tiles}")
        if self._max_image_tiles > self.max_tiles:
            raise StartupError(f"--mm-processor-kwargs: this model's max_image_tiles is at most {self.max_tiles}")

    def tiles(self, canvas: Size) -> int:
        """The number of tiles in a canvas."""
        return canvas.width * canvas.height // self.tile**2

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        sizes = [self._best_canvas(original, 1 if detail == Detail.LOW else self._max_image_tiles)]
        while (tiles := self.tiles(sizes[-1])) > 1:
            sizes.append(self._best_canvas(original, tiles - 1))
        return sizes

    def allows(self, original: Size, size: Size) -> bool:
        return size in self.canvases

    def num_tokens(self, size: Size) -> int:
        return self.tiles(size) * self.tokens_per_tile

    def num_encoded_tokens(self, size: Size) -> int:
        return self.max_tiles * self.tokens_per_tile

    def picture_size(self, original: Size, canvas: Size) -> Size:
        """The size to which an image is scaled within its canvas. A small one grows only until it fills one tile."""
        width, height = (min(max(own, self.tile), most) for own, most in zip(original.sides, canvas.sides, strict=True))
        width_scale = width / original.width
        height_scale = height / original.height
        if width_scale < height_scale:
            return Size(width, min(math.floor(original.height * width_scale) or 1, height))
        return Size(min(math.floor(original.width * height_scale) or 1, width), height)

    def _best_canvas(self, original: Size, max_tiles: int) -> Size:
        """The tightest canvas that holds the image without shrinking it, or else the one that shrinks it least."""

        def misfit(canvas: Size) -> tuple[bool, float, int]:
            scale = min(canvas.width / original.width, canvas.height / original.height)
            return scale < 1, -scale if scale < 1 else scale, self.tiles(canvas)

        return min((canvas for canvas in self.canvases if self.tiles(canvas) <= max_tiles), key=misfit)
