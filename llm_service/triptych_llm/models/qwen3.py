"""Qwen3, and the decoder of Qwen3-VL. Their layer is Llama's, with a norm on each query head and key head."""

from typing import Any

from torch import Tensor

from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import LayerCache
from triptych_llm.layers.norms import HeadRmsNorm
from triptych_llm.layers.rotary import interleaved_axis
from triptych_llm.layers.scope import Scope
from triptych_llm.models.llama import LlamaAttention, LlamaDecoderLayer
from triptych_llm.models.qwen2 import Qwen2


class Qwen3Attention(LlamaAttention):
    def __init__(self, config: Any, scope: Scope, cache: LayerCache, one_plus: bool = False) -> None:
        """With `one_plus` its norms scale by 1 + weight."""
        super().__init__(config, scope, cache)
        heads = cache.kind.heads
        eps = config.rms_norm_eps
        self.qk_norm = HeadRmsNorm(scope, heads.dim, eps, one_plus=one_plus, q_norm=heads.query, k_norm=heads.kv)

    def qkv(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.qk_norm(self.qkv_proj(x, batch.adapters))


class Qwen3DecoderLayer(LlamaDecoderLayer):
    attention_class = Qwen3Attention


class Qwen3(Qwen2):
    layer_class = Qwen3DecoderLayer


class Qwen3Vl(Qwen3):
    """With deepstack: features from within the vision encoder are added to the media tokens after the first layers."""

    def __init__(self, config: Any, scope: Scope) -> None:
        super().__init__(config, scope)
        depth = len(config.vision_config.deepstack_visual_indexes)
        self.deepstack_layers = [self.kernels.fuse([layer], self.hidden_size) for layer in self.layers[:depth]]
        self.later_layers = self.join_layers(self.layers[depth:])

    def rotary_axis(self, frequency: int) -> int:
        return interleaved_axis(frequency, self.config.rope_parameters.get("mrope_section", (24, 20, 20)))

    def forward(self, batch: ForwardBatch) -> Tensor:
        if not batch.media:
            return super().forward(batch)
        embeddings, *deepstack = batch.media.embeddings.split(self.hidden_size, dim=1)
        hidden = self.embed_tokens(batch.token_ids, batch.adapters)
        hidden.index_copy_(0, batch.media.token_indices, embeddings)
        rotation = self.rotary_emb(batch.positions)
        for layer, features in zip(self.deepstack_layers, deepstack, strict=False):
            layer(hidden, rotation, batch)
            hidden.index_add_(0, batch.media.token_indices, features)
        self.later_layers(hidden, rotation, batch)
        return hidden
