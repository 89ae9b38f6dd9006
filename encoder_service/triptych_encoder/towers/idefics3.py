"""The towers of Idefics3, SmolVLM and SmolVLM2."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triptych_common.media import Size
from triptych_common.models.families.idefics3 import Idefics3Processor
from triptych_common.models.families.smolvlm2 import SmolVlm2Processor
from triptych_encoder.towers.base import Source, Tile, Tower
from triptych_encoder.towers.blocks import BlockSpec, activation_of, split_by_tile, while_wanted, working_bytes
from triptych_encoder.towers.pixels import PATCH_AXES, Normalizer, fold
from triptych_encoder.towers.scope import Scope
from triptych_kernels import CannotLoad, Heads, Run

_PIXEL_SETTINGS = ("max_image_size", "resample", "image_mean", "image_std")


class Idefics3Tower(Tower):
    """SigLIP, a pixel shuffle and a projection. A tile is one square of an image, or the whole image at that size."""

    def __init__(self, config: Any, processor: Idefics3Processor, scope: Scope) -> None:
        kernels = scope.kernels
        vision = config.vision_config
        width = vision.hidden_size
        if processor.image_processor.get("max_image_size", {}).get("longest_edge", processor.tile) != processor.tile:
            raise CannotLoad("the processor's max_image_size does not fit the vision encoder")
        self.hidden_size = config.text_config.hidden_size
        self.num_blocks = vision.num_hidden_layers
        self._processor = processor
        self._kernels = kernels
        self._patch_size = vision.patch_size
        self._patches_per_side: int = processor.tile // vision.patch_size
        self._shuffle_factor = config.scale_factor
        self._resample = Image.Resampling(processor.image_processor.get("resample", Image.Resampling.LANCZOS))
        num_heads = vision.num_attention_heads
        self._heads = Heads(num_heads, num_heads, width // num_heads)
        num_patches = self._patches_per_side**2
        self._tile_bytes = working_bytes(kernels, num_patches, width, vision.intermediate_size)

        self._normalize = Normalizer(processor.image_processor, kernels)
        model = scope.top("vision_model")
        filters = (width, 3, self._patch_size, self._patch_size)
        self._patch_embedding = model.convolution("embeddings.patch_embedding", filters, PATCH_AXES)
        positions = model.tensor("embeddings.position_embedding.weight", num_patches, width)
        self._position_embedding = kernels.place(positions[_position_ids(self._patches_per_side)])
        spec = BlockSpec(
            activation=activation_of(vision.hidden_act),
            eps=vision.layer_norm_eps,
            attention_norm="layer_norm1",
            mlp_norm="layer_norm2",
        )
        self._blocks = spec.load(model / "encoder.layers", self.num_blocks, width)
        self._post_layernorm = model.layer_norm("post_layernorm", width, vision.layer_norm_eps)
        projection = scope.top("connector") / "modality_projection.proj"
        self._modality_projection = projection.linear(shape=(self.hidden_size, width * self._shuffle_factor**2))

    def embeddings_per_tile(self, size: Size) -> list[int]:
        return [self._processor.tokens_per_tile] * self._processor.num_tiles(size)

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        """Returns [side, side, 3] each. It resamples wherever transformers does, so that the pixels are the same."""
        side = self._processor.tile
        columns, rows = self._processor.grid(size)
        scaled = source.picture().resize(size.sides, self._resample)
        canvas = scaled.resize(self._processor.canvas(size).sides, self._resample)

        def tile(number: int) -> Image.Image:
            if number == columns * rows:  # The last tile shows the whole image.
                return canvas.resize((side, side), self._resample)
            row, column = divmod(number, columns)
            return canvas.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))

        return [np.asarray(tile(number)) for number in numbers]

    def blank_tile(self, largest: bool) -> Tile:
        return np.zeros((self._processor.tile, self._processor.tile, 3), np.uint8)

    def typical_tile(self) -> tuple[Tile, int]:
        return self.blank_tile(largest=True), self._processor.tokens_per_tile

    def activation_bytes(self, tile: Tile) -> int:
        return self._tile_bytes

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        count = len(tiles)
        side = self._patches_per_side
        covered = side * self._patch_size  # Pixels beyond the last whole patch are dropped.
        pixels = self._kernels.upload(torch.from_numpy(np.stack(tiles)))[:, :covered, :covered]
        x = self._position_embedding.repeat(count, 1)
        x = self._patch_embedding(self._normalize(fold(pixels, self._patch_size)), add_to=x)
        attend = self._kernels.plan_dense([Run(side**2)] * count, self._heads)
        for block in while_wanted(self._blocks, wanted):
            block(x, attend)
        shuffled = fold(self._post_layernorm(x).view(count, side, side, -1), self._shuffle_factor)
        embeddings = self._modality_projection(shuffled.flatten(1))
        return split_by_tile(embeddings, [self._processor.tokens_per_tile] * count)


class SmolVlm2Tower(Idefics3Tower):
    """A video's tile is one of its frames, squeezed into a square."""

    _processor: SmolVlm2Processor

    def __init__(self, config: Any, processor: SmolVlm2Processor, scope: Scope) -> None:
        for name, own in processor.video_processor.items():
            if name in _PIXEL_SETTINGS and own != processor.image_processor.get(name, own):
                raise CannotLoad(f"the video processor's {name} must be the image processor's")
        super().__init__(config, processor, scope)

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        if not size.frames:
            return super().cut(source, size, numbers)
        indices = self._processor.frame_indices(source.original, size)
        frames = (source.picture(indices[number]).resize(size.sides, self._resample) for number in numbers)
        return [np.asarray(frame.resize(self._processor.canvas(size).sides, self._resample)) for frame in frames]


def _position_ids(side: int) -> Tensor:
    """Each patch's index into the position embedding.

    The model buckets fractional coordinates in float32, which for some sides does not give 0, 1, 2, …
    """
    coordinates = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    buckets = torch.bucketize(coordinates, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets[None, :]).flatten()
