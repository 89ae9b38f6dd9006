"""The media processor of InternVL."""

from typing import Annotated

from pydantic import Field, StrictBool, StrictInt

from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import Arguments, IoArguments, over_ceiling
from triptych_common.models.families.base import Expansion
from triptych_common.models.families.general import GeneralVideoProcessor, VideoArguments


class ImageArguments(Arguments):
    crop_to_patches: StrictBool | None = None
    min_patches: Annotated[StrictInt, Field(ge=1, le=128)] | None = None
    max_patches: Annotated[StrictInt, Field(ge=1, le=128)] | None = None


class InternVlArguments(ImageArguments, VideoArguments):
    images_kwargs: ImageArguments = ImageArguments()


class InternVlProcessor(GeneralVideoProcessor):
    """Stretches an image to the grid of tiles nearest its shape, which is its size. One more tile shows all of it."""

    arguments = InternVlArguments
    image_token = "<IMG_CONTEXT>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.frame_tokens = self.min_embeddings = self.settings.get("image_seq_length", 256)
        self._least: int = self.image_settings.get("min_patches") or 1
        self._most: int = self.image_settings.get("max_patches") or 12
        self.image_kwargs = {"crop_to_patches": False}  # The tower has cut them.

    def _take(self, arguments: InternVlArguments, io: IoArguments) -> None:  # type: ignore[override]
        super()._take(arguments, io)
        for scope, layer in {"": arguments, "images_kwargs.": arguments.images_kwargs}.items():
            self._least = layer.min_patches or self._least
            self._most = 1 if layer.crop_to_patches is False else layer.max_patches or max(self._most, self._least)
            if self._server and self._most > (ceiling := self._server._most):
                raise over_ceiling(f"{scope}{'max' if layer.max_patches else 'min'}_patches", f"at most {ceiling}")
            if self._server and layer.crop_to_patches and self._server._most == 1:
                raise over_ceiling(f"{scope}crop_to_patches", "false")
            self._least = min(self._least, self._most)

    def image_sizes(self, original: Size, detail: Detail) -> list[Size]:
        sizes = [self._best_grid(original, 1 if detail == Detail.LOW else self._most)]
        while (tiles := self._tiles(sizes[-1])) > 1:
            sizes.append(self._best_grid(original, tiles - 1))
        return sizes

    def image_allows(self, original: Size, size: Size) -> bool:
        return size in self._grids(1, self._most)

    def image_tile_tokens(self, size: Size) -> list[int]:
        return [self.frame_tokens] * (self._tiles(size) + (self._tiles(size) > 1))

    def frame_indices(self, original: Size, size: Size) -> list[int]:
        return [(2 * number + 1) * original.frames // (2 * size.frames) for number in range(size.frames)]

    def expansion(self, original: Size, size: Size) -> Expansion:
        image = f"<img>{self.placeholders[Modality.IMAGE]}</img>"
        frames = "\n".join(f"Frame{number + 1}: {image}" for number in range(size.frames))
        return Expansion(frames, self.tile_tokens(size)) if frames else Expansion(image, [self.num_tokens(size)])

    def _tiles(self, size: Size) -> int:
        return size.width * size.height // (self.tile.width * self.tile.height)

    def _grids(self, least: int, most: int) -> list[Size]:
        shapes = ((columns, rows) for columns in range(1, most + 1) for rows in range(1, most // columns + 1))
        grids = (Size(columns * self.tile.width, rows * self.tile.height) for columns, rows in shapes)
        return sorted((grid for grid in grids if self._tiles(grid) >= least), key=self._tiles)

    def _best_grid(self, original: Size, most: int) -> Size:
        """Of the grids that are equally near in shape, the largest that the image would fill by over half."""
        grids = self._grids(min(self._least, most), most)
        misfits = [abs(original.width / original.height - grid.width / grid.height) for grid in grids]
        nearest = min(misfits)
        first, *others = (grid for grid, misfit in zip(grids, misfits, strict=True) if misfit == nearest)
        filled = [each for each in others if 2 * original.width * original.height > each.width * each.height]
        return filled[-1] if filled else first
