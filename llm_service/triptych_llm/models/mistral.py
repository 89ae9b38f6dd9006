"""Mistral, Ministral and Ministral 3, which are also the decoders of Mistral 3. Their layer is Llama's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triptych_kernels import Heads
from triptych_llm.layers.attention import self_attention
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import CacheKind, FullAttention, SlidingWindow
from triptych_llm.models.llama import Llama, LlamaAttention, LlamaDecoderLayer


class Mistral(Llama):
    """If the config has a sliding window, it is that of every layer, or of those that `layer_types` names."""

    @staticmethod
    def cache_kind(config: Any, layer: int, heads: Heads) -> CacheKind:
        layer_types = getattr(config, "layer_types", None)
        if config.sliding_window and (not layer_types or layer_types[layer] == "sliding_attention"):
            return SlidingWindow(heads, config.sliding_window)
        return FullAttention(heads)


class Ministral3Attention(LlamaAttention):
    def __call__(self, x: Tensor, inputs: Any, batch: ForwardBatch, residual: Tensor | None = None) -> Tensor:
        """`inputs` are what `Ministral3.load_rotary` gives."""
        qkv = self.qkv_proj(x, batch.adapters).mul_(inputs["qkv_scales"])
        return self.o_proj(self_attention(qkv, inputs["rotation"], batch, self.cache), batch.adapters, residual)

    def store_kv(self, x: Tensor, inputs: Any, batch: ForwardBatch) -> None:
        super().store_kv(x, inputs["rotation"], batch)  # Only the queries are scaled.


class Ministral3DecoderLayer(LlamaDecoderLayer):
    attention_class = Ministral3Attention


class Ministral3(Mistral):
    """Queries grow with the logarithm of how many times the original context fits before them, as in Llama 4."""

    layer_class = Ministral3DecoderLayer

    def load_rotary(self) -> Callable[[Tensor], dict[str, Tensor]]:
        rotate = super().load_rotary()
        beta = self.config.rope_parameters.get("llama_4_scaling_beta") or 0
        context = self.config.rope_parameters.get("original_max_position_embeddings") or self.cache_spec.max_positions
        heads = self.cache_spec.heads
        betas = beta * (torch.arange(heads.qkv_width, device=self.kernels.device) < heads.query_width).float()

        def rotate_and_scale(positions: Tensor) -> dict[str, Tensor]:
            growth = (positions[0, :, None] // context).log1p()
            return {"rotation": rotate(positions), "qkv_scales": (growth * betas).add_(1)}

        return rotate_and_scale
