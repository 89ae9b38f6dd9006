"""Gemma 3. Most layers have a window, each type of layer has its own rotary table, and a layer has four norms."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from triptych_kernels import CannotLoad, Heads, Layer
from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import CacheKind, FullAttention, KvCacheSpec, LayerCache, SlidingWindow
from triptych_llm.layers.mlp import GatedMlp
from triptych_llm.layers.norms import RmsNorm
from triptych_llm.layers.parallel import ONE_RANK, TensorParallel
from triptych_llm.layers.rotary import RotaryEmbedding
from triptych_llm.layers.scope import Scope
from triptych_llm.models.llama import Llama
from triptych_llm.models.qwen3 import Qwen3Attention


class Gemma3DecoderLayer:
    """Attention, which is like Qwen3's, and an MLP, each between two norms."""

    def __init__(self, config: Any, scope: Scope, cache: LayerCache) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(scope / name, config.hidden_size, config.rms_norm_eps, one_plus=True)

        self.layer_type = config.layer_types[cache.layer]
        self.input_layernorm = norm("input_layernorm")
        self.self_attn = Qwen3Attention(config, scope / "self_attn", cache, one_plus=True)
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.pre_feedforward_layernorm = norm("pre_feedforward_layernorm")
        self.mlp = GatedMlp(scope / "mlp", config.hidden_size, config.hidden_activation)
        self.post_feedforward_layernorm = norm("post_feedforward_layernorm")

    def __call__(self, hidden: Tensor, rotations: Mapping[str, Tensor], batch: ForwardBatch) -> None:
        attended = self.self_attn(self.input_layernorm(hidden), rotations[self.layer_type], batch)
        self.post_attention_layernorm(attended, residual=hidden)
        fed_forward = self.mlp(self.pre_feedforward_layernorm(hidden), batch.adapters)
        self.post_feedforward_layernorm(fed_forward, residual=hidden)


class Gemma3(Llama):
    """In every layer, an image's tokens see each other."""

    layer_class: Callable[[Any, Scope, LayerCache], Layer] = Gemma3DecoderLayer

    def __init__(self, config: Any, scope: Scope) -> None:
        super().__init__(config, scope)
        # In 16 bits the model was trained with this factor rounded, too.
        self.embed_scale = torch.tensor(self.hidden_size**0.5, dtype=self.kernels.dtype).item()

    @classmethod
    def kv_cache_spec(cls, config: Any, parallel: TensorParallel = ONE_RANK) -> KvCacheSpec:
        text = config.get_text_config()
        if text.use_bidirectional_attention:
            raise CannotLoad("with use_bidirectional_attention it is an embedding model, which generates no text")
        if text.attn_logit_softcapping:
            raise CannotLoad("attn_logit_softcapping is not supported")
        scale = text.query_pre_attn_scalar**-0.5
        heads = parallel.own_heads(Heads(text.num_attention_heads, text.num_key_value_heads, text.head_dim, scale))
        sees_images = text is not config
        caches = [
            LayerCache(layer, attention_kind(text, layer, heads, two_way_media=sees_images))
            for layer in range(text.num_hidden_layers)
        ]
        longest_run = config.mm_tokens_per_image if sees_images else 0
        return KvCacheSpec(caches, text.max_position_embeddings, longest_two_way_run=longest_run)

    def load_norm(self, module: Scope) -> RmsNorm:
        return RmsNorm(module, self.hidden_size, self.config.rms_norm_eps, one_plus=True)

    def load_rotary(self) -> Callable[[Tensor], dict[Any, Tensor]]:
        """A rotation for each type of layer."""
        head_dims = {self.config.layer_types[cache.layer]: cache.kind.heads.dim for cache in self.cache_spec.layers}
        tables = {
            layer_type: RotaryEmbedding(self.config, head_dim, self.rotary_axis, self.kernels.device, layer_type)
            for layer_type, head_dim in head_dims.items()
        }
        return lambda positions: {layer_type: table(positions) for layer_type, table in tables.items()}

    def embed_text(self, batch: ForwardBatch) -> Tensor:
        return super().embed_text(batch).mul_(self.embed_scale)

    def logits(self, hidden: Tensor, adapters: AdapterPlan | None) -> Tensor:
        logits = super().logits(hidden, adapters)
        cap = self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def attention_kind(config: Any, layer: int, heads: Heads, two_way_media: bool) -> CacheKind:
    match config.layer_types[layer]:
        case "sliding_attention":
            return SlidingWindow(heads, config.sliding_window, two_way_media=two_way_media)
        case "full_attention":
            return FullAttention(heads, two_way_media=two_way_media)
        case other:
            raise CannotLoad(f"the layer type {other} is not supported")
