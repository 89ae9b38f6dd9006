"""The tower of Idefics3 and SmolVLM: SigLIP, a pixel shuffle and a projection."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triptych_common.errors import StartupError
from triptych_common.families import MediaRules
from triptych_common.families.idefics3 import Idefics3Rules
from triptych_common.media import Size
from triptych_encoder.towers.base import Abandoned, Tile
from triptych_kernels import Heads, Kernels
from triptych_kernels.weights import Weights

_VISION = "model.vision_model"


class _LayerNorm:
    def __init__(self, kernels: Kernels, weights: Weights, name: str, eps: float) -> None:
        self._kernels, self._eps = kernels, eps
        self._weight, self._bias = (kernels.place(weights[f"{name}.{part}"]) for part in ("weight", "bias"))

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._weight, self._bias, self._eps)


class _Layer:
    def __init__(self, kernels: Kernels, weights: Weights, name: str, eps: float) -> None:
        self.attention_norm = _LayerNorm(kernels, weights, f"{name}.layer_norm1", eps)
        self.qkv = kernels.linear(*weights.stacked(*(f"{name}.self_attn.{part}_proj" for part in "qkv")))
        self.out = kernels.linear(*weights.stacked(f"{name}.self_attn.out_proj"))
        self.mlp_norm = _LayerNorm(kernels, weights, f"{name}.layer_norm2", eps)
        self.up = kernels.linear(*weights.stacked(f"{name}.mlp.fc1"), activation="gelu_tanh")
        self.down = kernels.linear(*weights.stacked(f"{name}.mlp.fc2"))


class Idefics3Tower:
    def __init__(self, config: Any, rules: MediaRules, weights: Weights, kernels: Kernels) -> None:
        assert isinstance(rules, Idefics3Rules)
        vision = config.vision_config
        self._patch, self._side, self._shuffle = (
            vision.patch_size,
            rules.tile // vision.patch_size,
            config.scale_factor,
        )
        if vision.hidden_act != "gelu_pytorch_tanh":
            raise StartupError(f"the tower's activation {vision.hidden_act} is not supported")
        if rules.tile != vision.image_size or (self._side // self._shuffle) ** 2 != rules.rows_per_tile:
            raise StartupError("the processor's max_image_size or image_seq_len does not fit the tower")
        self.hidden_size: int = config.text_config.hidden_size
        self._rules, self._kernels = rules, kernels
        self._resample = Image.Resampling(rules.image_processor.get("resample", Image.Resampling.LANCZOS))
        heads, eps = vision.num_attention_heads, vision.layer_norm_eps
        self._heads = Heads(heads, heads, vision.hidden_size // heads)
        self._floats_per_patch: int = vision.intermediate_size + 7 * vision.hidden_size

        self._levels = kernels.place(_normalized_levels(rules.image_processor))
        filters, bias = weights.stacked(f"{_VISION}.embeddings.patch_embedding")
        self._embed = kernels.linear(filters.permute(0, 2, 3, 1).flatten(1), bias)
        self._positions = kernels.place(weights[f"{_VISION}.embeddings.position_embedding.weight"])[
            _position_ids(self._side).to(kernels.device)
        ]
        self._layers = [
            _Layer(kernels, weights, f"{_VISION}.encoder.layers.{i}", eps) for i in range(vision.num_hidden_layers)
        ]
        self._norm = _LayerNorm(kernels, weights, f"{_VISION}.post_layernorm", eps)
        self._project = kernels.linear(*weights.stacked("model.connector.modality_projection.proj"))

    def tile_rows(self, size: Size) -> list[int]:
        return [self._rules.rows_per_tile] * (self._rules.rows(size) // self._rules.rows_per_tile)

    def cut(self, image: Image.Image, size: Size) -> list[Tile]:
        """Resamples at each step where the processor does, so that the pixels are the same."""
        tile, (columns, rows) = self._rules.tile, self._rules.grid(size)
        canvas = image.resize(size, self._resample).resize(self._rules.canvas(size), self._resample)
        corners = [(column * tile, row * tile) for row in range(rows) for column in range(columns)]
        parts = [canvas.crop((left, top, left + tile, top + tile)) for left, top in corners]
        return [np.asarray(part) for part in (*parts, canvas.resize((tile, tile), self._resample))]

    def activation_bytes(self, tile: Tile) -> int:
        return int(self._side**2 * self._floats_per_patch * self._kernels.dtype.itemsize)

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        count, covered = len(tiles), self._side * self._patch
        pixels = torch.from_numpy(np.stack(tiles)).to(self._kernels.device)[:, :covered, :covered]
        channels = torch.arange(3, device=pixels.device, dtype=torch.int32)
        levels = self._levels.index_select(0, (_fold(pixels, self._patch).int() * 3 + channels).flatten())
        x = self._embed(levels.view(count * self._side**2, -1), add_to=self._positions.repeat(count, 1))
        for layer in self._layers:
            if not wanted():
                raise Abandoned
            layer.out(self._kernels.dense_attention(layer.qkv(layer.attention_norm(x)), count, self._heads), add_to=x)
            layer.down(layer.up(layer.mlp_norm(x)), add_to=x)
        merged = _fold(self._norm(x).view(count, self._side, self._side, -1), self._shuffle)
        rows = self._project(merged.flatten(1)).cpu()
        return [part.clone() for part in rows.chunk(count)]  # The cache frees them one by one.


def _fold(grids: Tensor, side: int) -> Tensor:
    """[n, height, width, channels] to [squares, side * side, channels], both in reading order."""
    squares = grids.unflatten(1, (-1, side)).unflatten(3, (-1, side)).transpose(2, 3)
    return squares.reshape(-1, side * side, grids.shape[-1]).contiguous()


def _normalized_levels(processor: dict[str, Any]) -> Tensor:
    """The input value of each 8-bit level and channel, as a flat table of [256, 3]."""
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    levels = (torch.arange(256, dtype=torch.float64) * scale).float()[:, None].expand(-1, 3)
    if processor.get("do_normalize", True):
        mean, deviation = (torch.tensor(processor.get(key, 0.5)) for key in ("image_mean", "image_std"))
        levels = (levels - mean) / deviation
    return levels.flatten()


def _position_ids(side: int) -> Tensor:
    """The model buckets fractional coordinates in float32, which for some sides is not 0, 1, 2, …"""
    coordinates = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    buckets = torch.bucketize(coordinates, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets[None, :]).flatten()
