"""The towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5. A tile is a whole image, or a pair of frames.

A cell is the square of patches that merges into one embedding. Patches are kept in order cell by cell.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from triptych_common.media import Size
from triptych_common.models.families.qwen_vl import PAIR, Qwen2VlProcessor
from triptych_encoder.towers.base import Source, Tile, Tower
from triptych_encoder.towers.blocks import (
    Block,
    BlockSpec,
    activation_of,
    clamp_overflow,
    split_by_tile,
    while_wanted,
    working_bytes,
)
from triptych_encoder.towers.pixels import Normalizer, fold
from triptych_encoder.towers.scope import Scope
from triptych_kernels import CannotLoad, DenseAttention, Heads, Run
from triptych_kernels.layers import Norm

_EPS = 1e-6
_TYPICAL_SIDE = 448  # In pixels.
_BLOCK_SPEC = BlockSpec(  # Qwen2-VL's, which the later models vary.
    activation="quick_gelu",
    eps=_EPS,
    attention_norm="norm1",
    qkv_proj=("attn.qkv",),
    o_proj="attn.proj",
    mlp_norm="norm2",
)


class _PatchGrid(NamedTuple):
    """A tile's extent in patches."""

    rows: int
    columns: int

    @property
    def num_patches(self) -> int:
        return self.rows * self.columns


class _Merger:
    """The MLP that merges each cell's patches into one embedding.

    Its norm is over one patch or over a whole cell, as its size says.
    """

    def __init__(self, scope: Scope, norm: Norm, up_proj: str, down_proj: str, cell_width: int, outputs: int) -> None:
        self._norm = norm
        self._cell_width = cell_width
        self._up_proj = scope.linear(up_proj, shape=(cell_width, cell_width), activation="gelu")
        self._down_proj = scope.linear(down_proj, shape=(outputs, cell_width))

    def __call__(self, x: Tensor) -> Tensor:
        return self._down_proj(self._up_proj(self._norm(x.view(-1, self._norm.size)).view(-1, self._cell_width)))


class Qwen2VlTower(Tower):
    """A vision transformer at the image's own resolution, with rotary positions in two axes, and a merger."""

    def __init__(self, config: Any, processor: Qwen2VlProcessor, scope: Scope) -> None:
        kernels = scope.kernels
        vision = config.vision_config
        model = scope.top("visual")
        if vision.temporal_patch_size != PAIR:
            raise CannotLoad(f"a temporal_patch_size of {vision.temporal_patch_size} is not supported")
        self.hidden_size = config.get_text_config().hidden_size
        self.num_blocks = vision.depth
        self._processor = processor
        self._kernels = kernels
        self._patch_size = vision.patch_size
        self._merge_size = vision.spatial_merge_size
        self._resample = Image.Resampling(processor.image_processor.get("resample", Image.Resampling.BICUBIC))

        self._normalize = Normalizer(processor.image_processor, kernels)
        self._width = model.outputs_of("blocks.0.attn.proj")  # The three configs name it differently.
        filters = (self._width, 3, PAIR, self._patch_size, self._patch_size)
        self._patch_embed = model.convolution("patch_embed.proj", filters, input_axes=(3, 4, 2, 1))  # As in `_patches`.
        self._cell_width = self._width * self._merge_size**2
        self._heads = Heads(vision.num_heads, vision.num_heads, self._width // vision.num_heads)
        theta = (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10_000.0)
        half = self._heads.dim // 2
        self._frequencies = (1.0 / theta ** (torch.arange(0, half, 2, dtype=torch.float32) / half)).to(kernels.device)
        self._blocks = self._block_spec(vision).load(model / "blocks", self.num_blocks, self._width)
        self._load_own_parts(vision, model)

    def _block_spec(self, vision: Any) -> BlockSpec:
        return replace(_BLOCK_SPEC, activation=activation_of(vision.hidden_act))

    def _load_own_parts(self, vision: Any, model: Scope) -> None:
        """Loads the merger, and whatever else differs between the three models."""
        norm = self._block_spec(vision).load_norm(model, "merger.ln_q", self._width, _EPS)
        self._merger = _Merger(model / "merger", norm, "mlp.0", "mlp.2", self._cell_width, self.hidden_size)

    def embeddings_per_tile(self, size: Size) -> list[int]:
        return [self._processor.cells(size)] * self._processor.num_tiles(size)

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        """Returns [frames, height, width, 3] each, where an image has one frame."""
        frames_of_tile = self._processor.frame_pairs(source.original, size) if size.frames else [(0,)]

        def scaled(frame: int) -> Tile:
            return np.asarray(source.picture(frame).resize(size.sides, self._resample))

        return [np.stack([scaled(frame) for frame in frames_of_tile[number]]) for number in numbers]

    def blank_tile(self, largest: bool) -> Tile:
        side = self._processor.largest_side if largest else self._processor.cell
        return np.zeros((1, side, side, 3), np.uint8)

    def typical_tile(self) -> tuple[Tile, int]:
        cell = self._processor.cell
        side = min(_TYPICAL_SIDE // cell * cell, self._processor.largest_side)
        return np.zeros((1, side, side, 3), np.uint8), self._processor.num_tokens(Size(side, side))

    def activation_bytes(self, tile: Tile) -> int:
        grid = self._grid(tile)
        output_values = self._num_cells(grid) * 2 * len(self.tensor_names) * self.hidden_size
        return working_bytes(self._kernels, grid.num_patches, self._width, 4 * self._width) + 4 * output_values

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        grids = [self._grid(tile) for tile in tiles]
        x = torch.cat([self._patch_embed(self._normalize(self._patches(tile))) for tile in tiles])
        rotation = torch.cat([self._rotation(grid) for grid in grids])
        embeddings = self._encode(x, rotation, grids, while_wanted(self._blocks, wanted))
        return split_by_tile(embeddings, [self._num_cells(grid) for grid in grids])

    def _encode(self, x: Tensor, rotation: Tensor, grids: list[_PatchGrid], blocks: Iterator[Block]) -> Tensor:
        """Takes a batch's patches, [patches, width], through the blocks and the merger."""
        attend = self._attention_within_tiles(grids)
        for block in blocks:
            block(x, attend, rotation)
        return self._merger(x)

    def _attention_within_tiles(self, grids: list[_PatchGrid]) -> DenseAttention:
        return self._kernels.plan_dense([Run(grid.num_patches) for grid in grids], self._heads)

    def _grid(self, tile: Tile) -> _PatchGrid:
        return _PatchGrid(tile.shape[1] // self._patch_size, tile.shape[2] // self._patch_size)

    def _num_cells(self, grid: _PatchGrid) -> int:
        return grid.num_patches // self._merge_size**2

    def _by_cell(self, values: Tensor) -> Tensor:
        """Reorders [rows, columns, n] to [patches, n], cell by cell."""
        return fold(values[None], self._merge_size).flatten(0, 1)

    def _patches(self, tile: Tile) -> Tensor:
        """A tile's pixels as [patches, pixels of both frames, 3]. An image stands for both frames."""
        frames = self._kernels.upload(torch.from_numpy(tile)).expand(PAIR, -1, -1, -1)
        patches = fold(frames.permute(1, 2, 0, 3).flatten(2)[None], self._patch_size)
        return self._by_cell(patches.view(*self._grid(tile), -1)).unflatten(1, (-1, 3))

    def _rotation(self, grid: _PatchGrid) -> Tensor:
        """Each patch's rotary cosines and sines. Half the frequencies turn with its row, and half with its column."""
        axes = [torch.arange(side, device=self._kernels.device, dtype=torch.float32) for side in grid]
        coordinates = self._by_cell(torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1))
        angles = (coordinates[:, :, None] * self._frequencies).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


class Qwen25VlTower(Qwen2VlTower):
    """Qwen2-VL's tower with RMS norms and a gated MLP, in which most blocks attend only within square windows."""

    def _block_spec(self, vision: Any) -> BlockSpec:
        if vision.hidden_act != "silu":
            raise CannotLoad(f"the encoder's activation {vision.hidden_act} is not supported")
        return replace(
            _BLOCK_SPEC,
            activation="swiglu",
            load_norm=Scope.rms_norm,
            up_proj=("mlp.gate_proj", "mlp.up_proj"),
            down_proj="mlp.down_proj",
        )

    def _load_own_parts(self, vision: Any, model: Scope) -> None:
        super()._load_own_parts(vision, model)
        self._window_side = vision.window_size // self._processor.cell  # In cells.
        self._full_attention_blocks = vision.fullatt_block_indexes

    def _encode(self, x: Tensor, rotation: Tensor, grids: list[_PatchGrid], blocks: Iterator[Block]) -> Tensor:
        patches_per_cell = self._merge_size**2
        windows = self._windows(grids)
        window_order = self._kernels.upload(torch.cat(windows))
        x = x.unflatten(0, (-1, patches_per_cell))[window_order].flatten(0, 1)
        rotation = rotation.unflatten(0, (-1, patches_per_cell))[window_order].flatten(0, 1)
        full = self._attention_within_tiles(grids)
        windowed = self._kernels.plan_dense([Run(len(cells) * patches_per_cell) for cells in windows], self._heads)
        for number, block in enumerate(blocks):
            block(x, full if number in self._full_attention_blocks else windowed, rotation)
        clamp_overflow(x)  # The last block of the 3B model overflows float16 on some images.
        return self._merger(x)[window_order.argsort()]

    def _windows(self, grids: list[_PatchGrid]) -> list[Tensor]:
        """The cells of each window, as indices into the batch's cells.

        A tile's windows are sorted by size, which lets a backend run those of one size together.
        """
        counts = [self._num_cells(grid) for grid in grids]
        windows: list[Tensor] = []
        for cells, grid in zip(torch.arange(sum(counts)).split_with_sizes(counts), grids, strict=True):
            bands = cells.view(grid.rows // self._merge_size, -1).split(self._window_side)
            of_tile = [window.flatten() for band in bands for window in band.split(self._window_side, 1)]
            windows += sorted(of_tile, key=len)
        return windows


class Qwen3VlTower(Qwen2VlTower):
    """Qwen2-VL's tower with learned positions and DeepStack.

    DeepStack merges the states after some blocks into further embeddings, which the decoder's first layers add.
    """

    def _block_spec(self, vision: Any) -> BlockSpec:
        return replace(super()._block_spec(vision), up_proj=("mlp.linear_fc1",), down_proj="mlp.linear_fc2")

    def _deepstack_blocks(self, vision: Any) -> Sequence[int]:
        return list(vision.deepstack_visual_indexes)

    def _load_own_parts(self, vision: Any, model: Scope) -> None:
        def merger(scope: Scope, norm_size: int) -> _Merger:
            norm = scope.layer_norm("norm", norm_size, _EPS)
            return _Merger(scope, norm, "linear_fc1", "linear_fc2", self._cell_width, self.hidden_size)

        blocks = self._deepstack_blocks(vision)
        self.tensor_names = ("embeddings", *(f"deepstack_{i}" for i in range(len(blocks))))
        self._merger = merger(model / "merger", self._width)
        self._deepstack_mergers = {
            block: merger(model / "deepstack_merger_list" / i, self._cell_width) for i, block in enumerate(blocks)
        }
        stored = model.tensor("pos_embed.weight", vision.num_position_embeddings, self._width)
        table = stored.to(self._kernels.device, torch.float32, copy=True)
        side = math.isqrt(len(table))
        self._pos_embed = table.unflatten(0, (side, -1)).permute(2, 0, 1)[None]  # [1, width, side, side]

    def _encode(self, x: Tensor, rotation: Tensor, grids: list[_PatchGrid], blocks: Iterator[Block]) -> Tensor:
        for patches, grid in zip(x.split_with_sizes([grid.num_patches for grid in grids]), grids, strict=True):
            stretched = functional.interpolate(self._pos_embed, grid, mode="bilinear", align_corners=True)
            patches += self._by_cell(stretched[0].permute(1, 2, 0))
        attend = self._attention_within_tiles(grids)
        deepstack = []
        for number, block in enumerate(blocks):
            block(x, attend, rotation)
            if number in self._deepstack_mergers:
                deepstack.append(self._deepstack_mergers[number](x))
        return torch.cat([self._merger(x), *deepstack], dim=1)


class Qwen35Tower(Qwen3VlTower):
    """Qwen3-VL's tower without DeepStack."""

    def _deepstack_blocks(self, vision: Any) -> Sequence[int]:
        return []
