"""Qwen3-MoE, and the decoder of Qwen3-VL-MoE. Their layer is Qwen3's, with experts in place of the MLP."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from triptych_kernels import Heads
from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.cache_spec import CacheKind, FullAttention, SlidingWindow
from triptych_llm.layers.experts import Experts, Router
from triptych_llm.layers.scope import Scope
from triptych_llm.models.qwen3 import Qwen3, Qwen3DecoderLayer, Qwen3Vl


class Qwen3MoeSparseMoeBlock:
    def __init__(self, config: Any, scope: Scope) -> None:
        count = config.num_experts
        width = config.hidden_size
        normalize = config.model_type != "qwen3_moe" or config.norm_topk_prob  # The later models always do.
        self.gate = Router(scope / "gate", count, width, config.num_experts_per_tok, normalize)
        self.experts = Experts(scope / "experts", count, width, config.moe_intermediate_size, config.hidden_act)

    def __call__(self, x: Tensor, adapters: AdapterPlan | None, residual: Tensor | None = None) -> Tensor:
        return self.experts(x, *self.gate(x, adapters), residual)


class Qwen3MoeDecoderLayer(Qwen3DecoderLayer):
    def load_mlp(self, config: Any, scope: Scope, layer: int) -> Callable[..., Tensor]:
        """The config may leave some layers a plain MLP."""
        if layer in config.mlp_only_layers or not config.num_experts or (layer + 1) % config.decoder_sparse_step:
            return super().load_mlp(config, scope, layer)
        return Qwen3MoeSparseMoeBlock(config, scope)


class Qwen3Moe(Qwen3):
    layer_class = Qwen3MoeDecoderLayer

    @staticmethod
    def cache_kind(config: Any, layer: int, heads: Heads) -> CacheKind:
        """A window, if the config switches one on, is every layer's."""
        return SlidingWindow(heads, config.sliding_window) if config.sliding_window else FullAttention(heads)


class Qwen3VlMoe(Qwen3Vl):
    layer_class = Qwen3MoeDecoderLayer
