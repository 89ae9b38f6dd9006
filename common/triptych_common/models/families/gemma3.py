"""The media processor of Gemma 3."""

import math
from typing import Annotated

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.arguments import Arguments, IoArguments, over_ceiling
from triptych_common.models.families.base import Expansion, MediaProcessor, processor_settings

_START = "<start_of_image>"
_PLACEHOLDER = "<image_soft_token>"
_ONE_TILE = f"\n\n{_START}{_PLACEHOLDER}<end_of_image>\n\n"
_MOST_CROPS = 64


class PanAndScan(Arguments):
    """The defaults are transformers'."""

    do_pan_and_scan: StrictBool = False
    pan_and_scan_min_crop_size: Annotated[StrictInt, Field(ge=1)] = 256
    pan_and_scan_max_num_crops: Annotated[StrictInt, Field(ge=1, le=_MOST_CROPS)] = 4
    pan_and_scan_min_ratio_to_activate: Annotated[StrictFloat, Field(ge=0, allow_inf_nan=False)] = 1.2

    def num_crops(self, image: Size) -> int:
        short, long = sorted(image.sides)
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return 0
        ideal = min(math.floor(long / short + 0.5), long // self.pan_and_scan_min_crop_size)
        count = min(max(2, ideal), self.pan_and_scan_max_num_crops)
        return count if min(short, math.ceil(long / count)) >= self.pan_and_scan_min_crop_size else 0


class Gemma3Arguments(PanAndScan):
    images_kwargs: PanAndScan = PanAndScan()


class Gemma3Processor(MediaProcessor):
    """Squeezes an image into one square tile. With pan and scan, crops along its long side follow, a tile each.

    The size of an image with crops is `split`, and is that of the row or column of their tiles.
    """

    arguments = Gemma3Arguments

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholders = {Modality.IMAGE: _PLACEHOLDER}
        self.tile: int = checkpoint.config.get("vision_config", {}).get("image_size", 224)  # Its side, in pixels.
        self.min_embeddings = checkpoint.config.get("mm_tokens_per_image", 256)
        stored = processor_settings(checkpoint)
        own = {name: stored[name] for name in PanAndScan.model_fields if stored.get(name) is not None}
        self._settings = PanAndScan().model_copy(update=own)
        self._may_crop = True

    def _take(self, arguments: Gemma3Arguments, io: IoArguments) -> None:
        """A request may switch pan and scan on, unless the server's flag has switched it off."""
        most = self._settings.pan_and_scan_max_num_crops
        for scope, layer in {"": arguments, "images_kwargs.": arguments.images_kwargs}.items():
            given = layer.model_dump(exclude_unset=True, exclude={"images_kwargs"})
            self._settings = self._settings.model_copy(update=given)
            if not self._server:
                self._may_crop = given.get("do_pan_and_scan", self._may_crop)
            elif self._settings.do_pan_and_scan and not self._may_crop:
                raise over_ceiling(f"{scope}do_pan_and_scan", "false")
            elif self._settings.pan_and_scan_max_num_crops > most:
                raise over_ceiling(f"{scope}pan_and_scan_max_num_crops", f"at most {most}")

    def sizes(self, original: Size, detail: Detail) -> list[Size]:
        """A budget takes ever fewer crops. It skips a single one, which would show the whole image again."""
        wanted = 0 if detail == Detail.LOW else self._settings.num_crops(original)
        counts = [wanted, *range(wanted - 1, 1, -1)] if wanted else []
        cropped = [self._with_crops(original, count) for count in counts if _divides(original, count)]
        return [*cropped, Size(self.tile, self.tile)]

    def allows(self, original: Size, size: Size) -> bool:
        if not (count := self.num_tiles(size) - 1):
            return size == Size(self.tile, self.tile)
        return count <= _MOST_CROPS and size == self._with_crops(original, count) and _divides(original, count)

    def num_tiles(self, size: Size) -> int:
        return 1 + (max(size.sides) // self.tile if size.split else 0)

    def num_tokens(self, size: Size) -> int:
        return self.num_tiles(size) * self.min_embeddings

    def boxes(self, original: Size, size: Size) -> list[tuple[int, int, int, int]]:
        """What each tile shows of the image, as Pillow's (left, top, right, bottom). The last crop may be smaller."""
        width, height = original.sides
        step_x = math.ceil(width / (size.width // self.tile))
        step_y = math.ceil(height / (size.height // self.tile))
        crops = [
            (left, top, min(width, left + step_x), min(height, top + step_y))
            for top in range(0, height, step_y)
            for left in range(0, width, step_x)
        ]
        return [(0, 0, width, height), *(crops if size.split else ())]

    def unwrap(self, prompt: str) -> str:
        """The template writes only the start marker."""
        return prompt.replace(_START, _PLACEHOLDER)

    def expansion(self, original: Size, size: Size) -> Expansion:
        tiles = self.num_tiles(size)
        crops = " ".join([_ONE_TILE] * (tiles - 1))
        with_crops = f"Here is the original image {_ONE_TILE} and here are some crops to help you see better {crops}"
        return Expansion(with_crops if crops else _ONE_TILE, [self.min_embeddings] * tiles)

    def _with_crops(self, original: Size, count: int) -> Size:
        columns, rows = (count, 1) if original.width >= original.height else (1, count)
        return Size(columns * self.tile, rows * self.tile, split=True)


def _divides(image: Size, count: int) -> bool:
    """Whether that many crops of equal length leave any pixels for the last."""
    return (count - 1) * math.ceil(max(image.sides) / count) < max(image.sides)
