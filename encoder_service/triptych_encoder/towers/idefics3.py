"""The tower of Idefics3 and SmolVLM: SigLIP, a pixel shuffle and a projection."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triptych_common.media import Size
from triptych_common.models.families.idefics3 import Idefics3Processor
from triptych_encoder.towers.base import Source, Tile, Tower
from triptych_encoder.towers.blocks import BlockKind, activation_of, by_tile, while_wanted, working_bytes
from triptych_encoder.towers.pixels import Normalizer, fold
from triptych_kernels import CannotLoad, Heads, Kernels, Run
from triptych_kernels.layers import LayerNorm
from triptych_kernels.weights import Weights

_VISION = "model.vision_model"


class Idefics3Tower(Tower):
    def __init__(self, config: Any, processor: Idefics3Processor, weights: Weights, kernels: Kernels) -> None:
        vision = config.vision_config
        self._patch, self._shuffle = vision.patch_size, config.scale_factor
        self._side: int = processor.tile // self._patch
        if processor.image_processor.get("max_image_size", {}).get("longest_edge", processor.tile) != processor.tile:
            raise CannotLoad("the processor's max_image_size does not fit the tower")
        self.hidden_size = config.text_config.hidden_size
        self._processor, self._kernels = processor, kernels
        self._resample = Image.Resampling(processor.image_processor.get("resample", Image.Resampling.LANCZOS))
        heads, eps = vision.num_attention_heads, vision.layer_norm_eps
        self._heads = Heads(heads, heads, vision.hidden_size // heads)
        self._tile_bytes = working_bytes(kernels, self._side**2, vision.hidden_size, vision.intermediate_size)

        self._normalize = Normalizer(processor.image_processor, kernels)
        filters, bias = weights.stacked(f"{_VISION}.embeddings.patch_embedding")
        self._embed = kernels.linear(filters.permute(0, 2, 3, 1).flatten(1), bias)
        positions = weights[f"{_VISION}.embeddings.position_embedding.weight"]
        self._positions = kernels.place(positions[_position_ids(self._side)])
        kind = BlockKind(("layer_norm1", "layer_norm2"), activation_of(vision.hidden_act), eps)
        self._blocks = kind.load(kernels, weights, f"{_VISION}.encoder.layers", vision.num_hidden_layers)
        self.num_blocks = len(self._blocks)
        self._norm = LayerNorm(kernels, weights, f"{_VISION}.post_layernorm", eps)
        self._project = kernels.linear(*weights.stacked("model.connector.modality_projection.proj"))

    def embeddings_per_tile(self, size: Size) -> list[int]:
        return [self._processor.tokens_per_tile] * (self._processor.num_tokens(size) // self._processor.tokens_per_tile)

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        """Resamples at each step where the processor does, so that the pixels are the same."""
        tile, (columns, rows) = self._processor.tile, self._processor.grid(size)
        scaled = source.picture().resize(size.sides, self._resample)
        canvas = scaled.resize(self._processor.canvas(size).sides, self._resample)

        def part(number: int) -> Image.Image:
            if number == columns * rows:
                return canvas.resize((tile, tile), self._resample)
            left, top = number % columns * tile, number // columns * tile
            return canvas.crop((left, top, left + tile, top + tile))

        return [np.asarray(part(number)) for number in numbers]

    def blank_tile(self, largest: bool) -> Tile:
        return np.zeros((self._processor.tile, self._processor.tile, 3), np.uint8)

    def typical_tile(self) -> tuple[Tile, int]:
        return self.blank_tile(largest=True), self._processor.tokens_per_tile

    def activation_bytes(self, tile: Tile) -> int:
        return self._tile_bytes

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        count, covered = len(tiles), self._side * self._patch
        pixels = self._kernels.upload(torch.from_numpy(np.stack(tiles)))[:, :covered, :covered]
        x = self._embed(self._normalize(fold(pixels, self._patch)), add_to=self._positions.repeat(count, 1))
        attend = self._kernels.plan_dense([Run(self._side**2)] * count, self._heads)
        for block in while_wanted(self._blocks, wanted):
            block(x, attend)
        merged = fold(self._norm(x).view(count, self._side, self._side, -1), self._shuffle)
        return by_tile(self._project(merged.flatten(1)), [self._processor.tokens_per_tile] * count)


def _position_ids(side: int) -> Tensor:
    """The model buckets fractional coordinates in float32, which for some sides is not 0, 1, 2, …"""
    coordinates = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    buckets = torch.bucketize(coordinates, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets[None, :]).flatten()
