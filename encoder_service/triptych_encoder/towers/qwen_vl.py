"""The towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. A tile is a whole image, or a pair of frames.

Patches are kept cell by cell, where a cell is the square of patches that merges into one row.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from triptych_common.media import Size
from triptych_common.models.families.qwen_vl import PAIR, Qwen2VlProcessor
from triptych_encoder.towers.base import Source, Tile, Tower
from triptych_encoder.towers.blocks import Block, BlockKind, activation_of, by_tile, while_wanted, working_bytes
from triptych_encoder.towers.pixels import Normalizer, fold
from triptych_kernels import CannotLoad, Heads, Kernels, Run
from triptych_kernels.layers import LayerNorm, Norm, RmsNorm
from triptych_kernels.weights import Weights

_EPS = 1e-6
_TYPICAL_SIDE = 448  # In pixels.
_SHARED: dict[str, Any] = {"norms": ("norm1", "norm2"), "eps": _EPS, "qkv": ("attn.qkv",), "out": "attn.proj"}


class _Merger:
    """From a cell's patches to a row. The norm is over a patch or over the cell, as its weight says."""

    def __init__(self, kernels: Kernels, weights: Weights, norm: Norm, up: str, down: str) -> None:
        weight, bias = weights.stacked(up)
        self._norm, self._cell_width = norm, weight.shape[1]
        self._up, self._down = kernels.linear(weight, bias, "gelu"), kernels.linear(*weights.stacked(down))

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._up(self._norm(x.view(-1, self._norm.size)).view(-1, self._cell_width)))


class Qwen2VlTower(Tower):
    def __init__(self, config: Any, processor: Qwen2VlProcessor, weights: Weights, kernels: Kernels) -> None:
        vision, name = config.vision_config, weights.find("visual.", "model.visual.").removesuffix(".")
        if vision.temporal_patch_size != PAIR:
            raise CannotLoad(f"a temporal_patch_size of {vision.temporal_patch_size} is not supported")
        self.hidden_size = config.get_text_config().hidden_size
        self._processor, self._kernels = processor, kernels
        self._patch, self._merge = vision.patch_size, vision.spatial_merge_size
        self._resample = Image.Resampling(processor.image_processor.get("resample", Image.Resampling.BICUBIC))
        self._normalize = Normalizer(processor.image_processor, kernels)
        filters, bias = weights.stacked(f"{name}.patch_embed.proj")
        self._embed = kernels.linear(filters.permute(0, 3, 4, 2, 1).flatten(1), bias)
        self._width = len(filters)
        self._heads = Heads(vision.num_heads, vision.num_heads, self._width // vision.num_heads)
        theta = (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10_000.0)
        half = self._heads.dim // 2
        self._frequencies = (1.0 / theta ** (torch.arange(0, half, 2, dtype=torch.float32) / half)).to(kernels.device)
        self._blocks = self._block_kind(vision).load(kernels, weights, f"{name}.blocks", vision.depth)
        self.num_blocks = len(self._blocks)
        self._load_rest(vision, weights, name)

    def _block_kind(self, vision: Any) -> BlockKind:
        return BlockKind(activation=activation_of(vision.hidden_act), **_SHARED)

    def _load_rest(self, vision: Any, weights: Weights, name: str) -> None:
        norm = self._block_kind(vision).norm(self._kernels, weights, f"{name}.merger.ln_q", _EPS)
        self._merger = _Merger(self._kernels, weights, norm, f"{name}.merger.mlp.0", f"{name}.merger.mlp.2")

    def embeddings_per_tile(self, size: Size) -> list[int]:
        cells = self._processor.cells(size)
        return [cells] * (self._processor.num_tokens(size) // cells)

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        """[frames, height, width, 3], where an image has one frame."""
        frames = self._processor.frame_pairs(source.original, size) if size.frames else [(0,)]
        scaled = ((source.picture(i).resize(size.sides, self._resample) for i in frames[n]) for n in numbers)
        return [np.stack([np.asarray(picture) for picture in pictures]) for pictures in scaled]

    def blank_tile(self, largest: bool) -> Tile:
        side = self._processor.largest_side if largest else self._processor.cell
        return np.zeros((1, side, side, 3), np.uint8)

    def typical_tile(self) -> tuple[Tile, int]:
        cell = self._processor.cell
        side = min(_TYPICAL_SIDE // cell * cell, self._processor.largest_side)
        return np.zeros((1, side, side, 3), np.uint8), self._processor.num_tokens(Size(side, side))

    def activation_bytes(self, tile: Tile) -> int:
        rows, columns = self._grid(tile)
        outputs = rows * columns // self._merge**2 * 2 * len(self.tensor_names) * self.hidden_size
        return working_bytes(self._kernels, rows * columns, self._width, 4 * self._width) + 4 * outputs

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        grids = [self._grid(tile) for tile in tiles]
        x = torch.cat([self._embed(self._normalize(self._patches(tile))) for tile in tiles])
        rotation = torch.cat([self._rotation(*grid) for grid in grids])
        rows = self._encode(x, rotation, grids, while_wanted(self._blocks, wanted))
        return by_tile(rows, [height * width // self._merge**2 for height, width in grids])

    def _encode(self, x: Tensor, rotation: Tensor, grids: list[tuple[int, int]], blocks: Iterator[Block]) -> Tensor:
        attend = self._kernels.plan_dense([Run(height * width) for height, width in grids], self._heads)
        for block in blocks:
            block(x, attend, rotation)
        return self._merger(x)

    def _grid(self, tile: Tile) -> tuple[int, int]:
        return tile.shape[1] // self._patch, tile.shape[2] // self._patch

    def _by_cell(self, grid: Tensor) -> Tensor:
        """[height, width, n] to [patches, n]."""
        return fold(grid[None], self._merge).flatten(0, 1)

    def _patches(self, tile: Tile) -> Tensor:
        frames = self._kernels.upload(torch.from_numpy(tile)).expand(PAIR, -1, -1, -1)
        patches = fold(frames.permute(1, 2, 0, 3).flatten(2)[None], self._patch)
        return self._by_cell(patches.view(*self._grid(tile), -1)).unflatten(1, (-1, 3))

    def _rotation(self, height: int, width: int) -> Tensor:
        """Half the frequencies turn with a patch's row, and half with its column."""
        axes = [torch.arange(side, device=self._kernels.device, dtype=torch.float32) for side in (height, width)]
        places = self._by_cell(torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1))
        angles = (places[:, :, None] * self._frequencies).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


class Qwen25VlTower(Qwen2VlTower):
    """Most blocks attend within windows."""

    def _block_kind(self, vision: Any) -> BlockKind:
        if vision.hidden_act != "silu":
            raise CannotLoad(f"the tower's activation {vision.hidden_act} is not supported")
        mlp: dict[str, Any] = {"up": ("mlp.gate_proj", "mlp.up_proj"), "down": "mlp.down_proj"}
        return BlockKind(activation="swiglu", norm=RmsNorm, **mlp, **_SHARED)

    def _load_rest(self, vision: Any, weights: Weights, name: str) -> None:
        super()._load_rest(vision, weights, name)
        self._window_cells, self._unwindowed = vision.window_size // self._processor.cell, vision.fullatt_block_indexes

    def _encode(self, x: Tensor, rotation: Tensor, grids: list[tuple[int, int]], blocks: Iterator[Block]) -> Tensor:
        per_cell, side = self._merge**2, self._window_cells
        windows: list[Tensor] = []
        cells = torch.arange(len(x) // per_cell).split_with_sizes([h * w // per_cell for h, w in grids])
        for numbers, (height, _) in zip(cells, grids, strict=True):
            bands = numbers.view(height // self._merge, -1).split(side)
            # Those of one size side by side, which lets a backend run them together.
            windows += sorted((window.flatten() for band in bands for window in band.split(side, 1)), key=len)
        order = self._kernels.upload(torch.cat(windows))
        x, rotation = (rows.unflatten(0, (-1, per_cell))[order].flatten(0, 1) for rows in (x, rotation))
        whole = self._kernels.plan_dense([Run(height * width) for height, width in grids], self._heads)
        windowed = self._kernels.plan_dense([Run(len(window) * per_cell) for window in windows], self._heads)
        for number, block in enumerate(blocks):
            block(x, whole if number in self._unwindowed else windowed, rotation)
        return self._merger(x)[order.argsort()]


class Qwen3VlTower(Qwen2VlTower):
    """It adds learned positions, and some blocks also give rows of their own, for the decoder's first layers."""

    def _block_kind(self, vision: Any) -> BlockKind:
        activation = activation_of(vision.hidden_act)
        return BlockKind(activation=activation, up=("mlp.linear_fc1",), down="mlp.linear_fc2", **_SHARED)

    def _load_rest(self, vision: Any, weights: Weights, name: str) -> None:
        def merger(name: str) -> _Merger:
            norm = LayerNorm(self._kernels, weights, f"{name}.norm", _EPS)
            return _Merger(self._kernels, weights, norm, f"{name}.linear_fc1", f"{name}.linear_fc2")

        self._merger, taps = merger(f"{name}.merger"), vision.deepstack_visual_indexes
        self._deepstack = {block: merger(f"{name}.deepstack_merger_list.{i}") for i, block in enumerate(taps)}
        self.tensor_names = ("embeddings", *(f"deepstack_{i}" for i in range(len(taps))))
        table = weights[f"{name}.pos_embed.weight"].to(self._kernels.device, torch.float32, copy=True)
        self._positions = table.unflatten(0, (math.isqrt(len(table)), -1)).permute(2, 0, 1)[None]

    def _encode(self, x: Tensor, rotation: Tensor, grids: list[tuple[int, int]], blocks: Iterator[Block]) -> Tensor:
        for patches, grid in zip(x.split_with_sizes([h * w for h, w in grids]), grids, strict=True):
            stretched = functional.interpolate(self._positions, grid, mode="bilinear", align_corners=True)
            patches += self._by_cell(stretched[0].permute(1, 2, 0))
        attend, deepstack = self._kernels.plan_dense([Run(h * w) for h, w in grids], self._heads), []
        for number, block in enumerate(blocks):
            block(x, attend, rotation)
            if number in self._deepstack:
                deepstack.append(self._deepstack[number](x))
        return torch.cat([self._merger(x), *deepstack], dim=1)
