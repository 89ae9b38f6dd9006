"""The tower of Llama 3.2 Vision. An image's tiles see each other, so the unit here is its whole canvas."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triptych_common.media import Size
from triptych_common.models.families.mllama import MllamaProcessor
from triptych_encoder.towers.base import Source, Tile, Tower
from triptych_encoder.towers.blocks import BlockKind, activation_of, by_tile, while_wanted, working_bytes
from triptych_encoder.towers.pixels import Normalizer, fold
from triptych_kernels import Heads, Kernels, Run
from triptych_kernels.layers import LayerNorm
from triptych_kernels.weights import Weights

_OUTER_EPS = 1e-5
_WARM_UP_TOKENS = 256


class MllamaTower(Tower):
    def __init__(self, config: Any, processor: MllamaProcessor, weights: Weights, kernels: Kernels) -> None:
        vision, root = config.vision_config, weights.find("vision_model.", "model.vision_model.")
        self.hidden_size = config.text_config.hidden_size
        self._processor, self._kernels, self._patch, self._width = (
            processor,
            kernels,
            vision.patch_size,
            vision.hidden_size,
        )
        self._resample = Image.Resampling(processor.image_processor.get("resample", Image.Resampling.BILINEAR))
        self._heads = Heads(vision.attention_heads, vision.attention_heads, self._width // vision.attention_heads)
        self._taps: list[int] = vision.intermediate_layers_indices
        # The model pads each tile to a multiple of 8 with rows of zeros, which its real rows attend to.
        self._fillers = -processor.tokens_per_tile % 8 * processor.max_tiles
        rows = processor.min_embeddings + self._fillers
        self._canvas_bytes = working_bytes(kernels, rows, self._width, vision.intermediate_size)
        self._canvas_bytes += rows * (3 * vision.vision_output_dim + self.hidden_size) * kernels.dtype.itemsize

        def by_canvas(module: str, table: str) -> tuple[Tensor, float]:
            """[canvases, tiles, rows or 1, width] as stored, and its gate. The first entry stands for no image."""
            entries = weights[f"{root}{module}.{table}.weight"][1:].to(kernels.device, copy=True)
            gate = weights[f"{root}{module}.gate"].float().tanh().item()
            return entries.view(len(entries), processor.max_tiles, -1, self._width), gate

        self._normalize = Normalizer(processor.image_processor, kernels)
        self._embed = kernels.linear(weights[f"{root}patch_embedding.weight"].permute(0, 2, 3, 1).flatten(1))
        self._class_row = kernels.place(weights[f"{root}class_embedding"])
        self._before = by_canvas("pre_tile_positional_embedding", "embedding")
        self._after = by_canvas("post_tile_positional_embedding", "embedding")
        self._tile_positions = by_canvas("gated_positional_embedding", "tile_embedding")
        positions = weights[f"{root}gated_positional_embedding.embedding"].float()
        self._positions = kernels.place(positions * (1 - self._tile_positions[1]))
        self._first_norm = LayerNorm(kernels, weights, f"{root}layernorm_pre", _OUTER_EPS)
        self._middle_norm = LayerNorm(kernels, weights, f"{root}layernorm_post", _OUTER_EPS)
        norms = ("input_layernorm", "post_attention_layernorm")
        kind = BlockKind(norms, activation_of(vision.hidden_act), vision.norm_eps, out="self_attn.o_proj")
        self._blocks = kind.load(kernels, weights, f"{root}transformer.layers", vision.num_hidden_layers)
        self._global_blocks = replace(kind, gates=("gate_attn", "gate_ffn")).load(
            kernels, weights, f"{root}global_transformer.layers", vision.num_global_layers
        )
        self.num_blocks = len(self._blocks) + len(self._global_blocks)
        self._project = kernels.linear(*weights.stacked(root.replace("vision_model.", "multi_modal_projector")))

    def embeddings_per_tile(self, size: Size) -> list[int]:
        return [self._processor.num_embeddings(size)]

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        canvas = Image.new("RGB", size.sides)
        canvas.paste(source.picture().resize(self._processor.fitted(source.original, size).sides, self._resample))
        return [np.array(canvas)]

    def blank_tile(self, largest: bool) -> Tile:
        return np.zeros((self._processor.tile, self._processor.tile, 3), np.uint8)

    def typical_tile(self) -> tuple[Tile, int]:
        """A full canvas, as a photo gives. One with fewer tiles takes as long."""
        canvas = max(self._processor.canvases, key=self._processor.tiles)
        return np.zeros((canvas.height, canvas.width, 3), np.uint8), self._processor.num_tokens(canvas)

    def warm_up(self) -> None:
        """Runs one block on a few tokens, since on a whole canvas even one takes a CPU seconds."""
        x = self._inputs(self.blank_tile(largest=False), 0)[:_WARM_UP_TOKENS]
        self._blocks[0](x, self._kernels.plan_dense([Run(len(x))], self._heads))

    def activation_bytes(self, tile: Tile) -> int:
        return self._canvas_bytes

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        """Each canvas is laid out as its real tiles, its padding tiles, then the fillers of all."""
        processor, count = self._processor, len(tiles)
        canvases = [Size(tile.shape[1], tile.shape[0]) for tile in tiles]
        kinds, stored = [processor.canvases.index(canvas) for canvas in canvases], processor.num_embeddings(canvases[0])
        x = self._class_row.new_zeros(count * (stored + self._fillers), self._width)
        by_canvas = x.view(count, -1, self._width)
        for rows, pixels, kind in zip(by_canvas, tiles, kinds, strict=True):
            rows[:stored] = self._inputs(pixels, kind)
        runs = [
            Run(stored + self._fillers, stored + self._fillers - processor.num_tokens(canvas)) for canvas in canvases
        ]
        attend, taps = self._kernels.plan_dense(runs, self._heads), {}
        for number, block in enumerate(while_wanted(self._blocks, wanted)):
            block(x, attend)
            if number in self._taps:
                taps[number] = by_canvas[:, :stored].clone()
        x.copy_(self._middle_norm(x))
        for rows, kind in zip(by_canvas, kinds, strict=True):
            for part in rows.split_with_sizes([stored, self._fillers]):
                _add(part.unflatten(0, (processor.max_tiles, len(part) // processor.max_tiles)), self._after, kind)
        for block in while_wanted(self._global_blocks, wanted):
            block(x, attend)
        features = [by_canvas[:, :stored], torch.stack([taps[number] for number in self._taps], dim=-1).flatten(2)]
        return by_tile(self._project(torch.cat(features, dim=-1).flatten(0, 1)), [stored] * count)

    def _inputs(self, pixels: Tile, kind: int) -> Tensor:
        side = self._processor.tile
        tiles = fold(torch.from_numpy(pixels)[None], side).view(-1, side, side, 3)
        x = self._class_row.new_zeros(self._processor.max_tiles, self._processor.tokens_per_tile, self._width)
        x[:, 0] = self._class_row
        x[: len(tiles), 1:] = self._embed(self._normalize(fold(tiles, self._patch))).unflatten(0, (len(tiles), -1))
        _add(x[:, 1:], self._before, kind)
        _add(x.add_(self._positions), self._tile_positions, kind)
        return self._first_norm(x.flatten(0, 1))


def _add(tiles: Tensor, embedding: tuple[Tensor, float], kind: int) -> None:
    table, gate = embedding
    tiles.add_(table[kind].to(tiles.dtype), alpha=gate)
