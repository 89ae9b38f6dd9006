"""The tower of Llama 3.2 Vision."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from triptych_common.media import Size
from triptych_common.models.families.mllama import MllamaProcessor
from triptych_encoder.towers.base import Source, Tile, Tower
from triptych_encoder.towers.blocks import BlockSpec, activation_of, split_by_tile, while_wanted, working_bytes
from triptych_encoder.towers.pixels import PATCH_AXES, Normalizer, fold
from triptych_encoder.towers.scope import Scope
from triptych_kernels import Heads, Run

_OUTER_EPS = 1e-5  # Of the norms outside the blocks.
_WARM_UP_TOKENS = 256


class _AspectRatioEmbedding(NamedTuple):
    """A learned, gated term for each of a canvas's tiles, which depends on how the canvas arranges them."""

    table: Tensor  # [aspect ratios, max_tiles, tokens or 1, width], in the checkpoint's dtype.
    gate: float

    def add_to(self, tiles: Tensor, aspect_ratio: int) -> None:
        tiles.add_(self.table[aspect_ratio].to(tiles.dtype), alpha=self.gate)


class MllamaTower(Tower):
    """A local transformer, a gated global one, and a projection of the output joined with some local blocks' inputs.

    The model's square tiles attend to each other, so the `Tile` that is batched and cached is an image's whole canvas.
    A canvas's tokens are those of its real tiles, then those of its padding tiles, then the fillers of all of them.
    Fillers are tokens of zeros with which the model pads each tile to a multiple of 8. Real tokens attend to the
    padding tiles and the fillers, but neither give embeddings.
    """

    def __init__(self, config: Any, processor: MllamaProcessor, scope: Scope) -> None:
        kernels = scope.kernels
        vision = config.vision_config
        model = scope.top("vision_model")
        self.hidden_size = config.text_config.hidden_size
        self.num_blocks = vision.num_hidden_layers + vision.num_global_layers
        self._processor = processor
        self._kernels = kernels
        self._patch_size = vision.patch_size
        self._width = width = vision.hidden_size
        self._resample = Image.Resampling(processor.image_processor.get("resample", Image.Resampling.BILINEAR))
        self._heads = Heads(vision.attention_heads, vision.attention_heads, self._width // vision.attention_heads)
        self._intermediate_blocks: list[int] = vision.intermediate_layers_indices
        self._num_tile_tokens = processor.tokens_per_tile * processor.max_tiles
        self._num_fillers = -processor.tokens_per_tile % 8 * processor.max_tiles
        num_tokens = self._num_tile_tokens + self._num_fillers
        output_bytes = num_tokens * (3 * vision.vision_output_dim + self.hidden_size) * kernels.dtype.itemsize
        self._canvas_bytes = working_bytes(kernels, num_tokens, self._width, vision.intermediate_size) + output_bytes

        def aspect_ratio_embedding(module: str, table_name: str, tokens: int = 1) -> _AspectRatioEmbedding:
            shape = (1 + len(processor.canvases), processor.max_tiles * tokens * width)
            stored = model.tensor(f"{module}.{table_name}.weight", *shape)
            table = stored[1:].to(kernels.device, copy=True)  # The first entry stands for no image.
            gate = model.tensor(f"{module}.gate", 1).float().tanh().item()
            return _AspectRatioEmbedding(table.view(len(table), processor.max_tiles, tokens, width), gate)

        self._normalize = Normalizer(processor.image_processor, kernels)
        filters = (width, 3, self._patch_size, self._patch_size)
        self._patch_embedding = model.convolution("patch_embedding", filters, PATCH_AXES)
        self._class_embedding = kernels.place(model.tensor("class_embedding", width))
        self._pre_tile_embedding = aspect_ratio_embedding("pre_tile_positional_embedding", "embedding")
        self._post_tile_embedding = aspect_ratio_embedding("post_tile_positional_embedding", "embedding")
        tile_tokens = processor.tokens_per_tile
        self._tile_embedding = aspect_ratio_embedding("gated_positional_embedding", "tile_embedding", tile_tokens)
        positions = model.tensor("gated_positional_embedding.embedding", tile_tokens, width).float()
        self._position_embedding = kernels.place(positions * (1 - self._tile_embedding.gate))
        self._layernorm_pre = model.layer_norm("layernorm_pre", width, _OUTER_EPS)
        self._layernorm_post = model.layer_norm("layernorm_post", width, _OUTER_EPS)
        spec = BlockSpec(
            activation=activation_of(vision.hidden_act),
            eps=vision.norm_eps,
            attention_norm="input_layernorm",
            o_proj="self_attn.o_proj",
            mlp_norm="post_attention_layernorm",
        )
        gated = replace(spec, attention_gate="gate_attn", mlp_gate="gate_ffn")
        self._local_blocks = spec.load(model / "transformer.layers", vision.num_hidden_layers, width)
        self._global_blocks = gated.load(model / "global_transformer.layers", vision.num_global_layers, width)
        joined_width = width * (1 + len(self._intermediate_blocks))
        self._projector = scope.top("multi_modal_projector").linear(shape=(self.hidden_size, joined_width))

    def embeddings_per_tile(self, size: Size) -> list[int]:
        return [self._processor.num_tokens(size)]

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        """Returns the one canvas, [height, width, 3], with the image in its top left corner."""
        canvas = Image.new("RGB", size.sides)
        canvas.paste(source.picture().resize(self._processor.picture_size(source.original, size).sides, self._resample))
        return [np.array(canvas)]

    def blank_tile(self, largest: bool) -> Tile:
        return np.zeros((self._processor.tile, self._processor.tile, 3), np.uint8)

    def typical_tile(self) -> tuple[Tile, int]:
        """A full canvas, as a photo gives. One with fewer tiles takes as long."""
        canvas = max(self._processor.canvases, key=self._processor.tiles)
        return np.zeros((canvas.height, canvas.width, 3), np.uint8), self._processor.num_tokens(canvas)

    def warm_up(self) -> None:
        """Runs one block on a few tokens, since on a whole canvas even one takes a CPU seconds."""
        x = self._embed(self.blank_tile(largest=False), aspect_ratio=0)[:_WARM_UP_TOKENS]
        self._local_blocks[0](x, self._kernels.plan_dense([Run(len(x))], self._heads))

    def activation_bytes(self, tile: Tile) -> int:
        return self._canvas_bytes

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        processor = self._processor
        canvases = [Size(tile.shape[1], tile.shape[0]) for tile in tiles]
        aspect_ratios = [processor.canvases.index(canvas) for canvas in canvases]
        counts = [processor.num_tokens(canvas) for canvas in canvases]
        num_tokens = self._num_tile_tokens + self._num_fillers

        x = self._class_embedding.new_zeros(len(tiles) * num_tokens, self._width)
        by_canvas = x.view(len(tiles), num_tokens, self._width)
        for tokens, pixels, aspect_ratio in zip(by_canvas, tiles, aspect_ratios, strict=True):
            tokens[: self._num_tile_tokens] = self._embed(pixels, aspect_ratio)
        attend = self._kernels.plan_dense([Run(num_tokens, num_tokens - count) for count in counts], self._heads)

        def real_tokens() -> Tensor:
            return torch.cat([tokens[:count] for tokens, count in zip(by_canvas, counts, strict=True)])

        block_inputs = {}
        for number, block in enumerate(while_wanted(self._local_blocks, wanted)):
            if number in self._intermediate_blocks:  # As in Meta's code. transformers 5 takes the block's output.
                block_inputs[number] = real_tokens()
            block(x, attend)

        x.copy_(self._layernorm_post(x))
        for tokens, aspect_ratio in zip(by_canvas, aspect_ratios, strict=True):
            for part in tokens.split_with_sizes([self._num_tile_tokens, self._num_fillers]):
                by_tile = part.unflatten(0, (processor.max_tiles, len(part) // processor.max_tiles))
                self._post_tile_embedding.add_to(by_tile, aspect_ratio)
        for block in while_wanted(self._global_blocks, wanted):
            block(x, attend)

        intermediate = torch.stack([block_inputs[number] for number in self._intermediate_blocks], dim=-1).flatten(1)
        return split_by_tile(self._projector(torch.cat([real_tokens(), intermediate], dim=1)), counts)

    def _embed(self, pixels: Tile, aspect_ratio: int) -> Tensor:
        """The first block's input for one canvas, without its fillers: [max_tiles * tokens_per_tile, width]."""
        side = self._processor.tile
        tiles = fold(torch.from_numpy(pixels)[None], side).view(-1, side, side, 3)
        patches = self._patch_embedding(self._normalize(fold(tiles, self._patch_size)))
        x = self._class_embedding.new_zeros(self._processor.max_tiles, self._processor.tokens_per_tile, self._width)
        x[:, 0] = self._class_embedding
        x[: len(tiles), 1:] = patches.unflatten(0, (len(tiles), -1))
        self._pre_tile_embedding.add_to(x[:, 1:], aspect_ratio)
        x += self._position_embedding
        self._tile_embedding.add_to(x, aspect_ratio)
        return self._layernorm_pre(x.flatten(0, 1))
