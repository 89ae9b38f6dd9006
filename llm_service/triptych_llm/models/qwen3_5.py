"""Qwen3.5, dense or with experts. Most layers have Gated DeltaNet, and the rest attention with a gate on its output."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from triptych_kernels import CannotLoad, Heads
from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.attention import self_attention
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import FullAttention, KvCacheSpec, LayerCache, Recurrent
from triptych_llm.layers.delta_net import GatedDeltaNet, delta_heads
from triptych_llm.layers.linear import Linear, ReplicatedLinear, RowParallelLinear
from triptych_llm.layers.mlp import GatedMlp
from triptych_llm.layers.norms import HeadRmsNorm, RmsNorm
from triptych_llm.layers.parallel import ONE_RANK, TensorParallel
from triptych_llm.layers.rotary import interleaved_axis
from triptych_llm.layers.scope import Scope
from triptych_llm.models.llama import Llama
from triptych_llm.models.qwen3_moe import Qwen3MoeSparseMoeBlock

# The values that are served, of settings that change the model. transformers ignores all but the first.
_SETTINGS = {
    "hidden_act": ("silu",),
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "linear_allow_neg_eigval": (False,),
    "norm_topk_prob": (True,),
}


class Qwen35Attention:
    """In `q_proj`, each head's query is followed by as many gates for its output."""

    def __init__(self, config: Any, scope: Scope, cache: LayerCache) -> None:
        heads = cache.kind.heads
        width = config.hidden_size
        query_width = config.num_attention_heads * heads.dim
        kv_width = config.num_key_value_heads * heads.dim
        kv_shape = (kv_width, width)
        scope.check_shapes(
            q_proj=(2 * query_width, width), k_proj=kv_shape, v_proj=kv_shape, o_proj=(width, query_width)
        )
        q_proj, k_proj, v_proj = ((scope / name).name for name in ("q_proj", "k_proj", "v_proj"))
        own = scope.parallel.own_head_features(2 * query_width, 2 * heads.dim)
        halves = [(q_proj, (slice(start, start + heads.dim),)) for start in range(own.start, own.stop, heads.dim)]
        own_kv = (scope.parallel.own_head_features(kv_width, heads.dim),)

        self.qkv_proj = Linear(scope, [*halves[0::2], (k_proj, own_kv), (v_proj, own_kv)])
        self.gate_proj = Linear(scope, halves[1::2])
        eps = config.rms_norm_eps
        self.qk_norm = HeadRmsNorm(scope, heads.dim, eps, one_plus=True, q_norm=heads.query, k_norm=heads.kv)
        self.o_proj = RowParallelLinear(scope, "o_proj")
        self.cache = cache
        self.kernels = scope.kernels

    def __call__(self, x: Tensor, rotation: Tensor, batch: ForwardBatch, residual: Tensor) -> None:
        qkv = self.qk_norm(self.qkv_proj(x, batch.adapters))
        mixed = self_attention(qkv, rotation, batch, self.cache)
        gated = self.kernels.sigmoid_gate(mixed, self.gate_proj(x, batch.adapters))
        self.o_proj(gated, batch.adapters, residual)


class Qwen35SparseMoeBlock(Qwen3MoeSparseMoeBlock):
    """Qwen3's experts, and a shared one that every token takes, scaled by a gate of its own."""

    def __init__(self, config: Any, scope: Scope) -> None:
        self.parallel = scope.parallel  # The ranks add up once, for both kinds of expert.
        scope = dataclasses.replace(scope, parallel=TensorParallel(scope.parallel.rank, scope.parallel.size))
        super().__init__(config, scope)
        scope.check_shapes(shared_expert_gate=(1, config.hidden_size))
        self.shared_expert = GatedMlp(scope / "shared_expert", config.hidden_size, config.hidden_act)
        self.shared_expert_gate = ReplicatedLinear(scope, "shared_expert_gate")
        self.kernels = scope.kernels

    def __call__(self, x: Tensor, adapters: AdapterPlan | None, residual: Tensor | None = None) -> Tensor:
        return self.parallel.summed(partial(self._own_share, x, adapters), residual)

    def _own_share(self, x: Tensor, adapters: AdapterPlan | None, residual: Tensor | None = None) -> Tensor:
        """The gate goes before `down_proj`, which is linear, so that this can add straight to the residual."""
        inner = self.shared_expert.gate_up_proj(x, adapters)
        gated = self.kernels.sigmoid_gate(inner, self.shared_expert_gate(x, adapters))
        return super().__call__(x, adapters, self.shared_expert.down_proj(gated, adapters, residual))


class Qwen35DecoderLayer:
    """Either kind of attention and an MLP, each of which adds to `hidden` in place."""

    def __init__(self, config: Any, scope: Scope, cache: LayerCache) -> None:
        width = config.hidden_size
        eps = config.rms_norm_eps
        self.is_recurrent = isinstance(cache.kind, Recurrent)
        self.input_layernorm = RmsNorm(scope / "input_layernorm", width, eps, one_plus=True)
        if self.is_recurrent:
            self.linear_attn = GatedDeltaNet(config, scope / "linear_attn", cache)
        else:
            self.self_attn = Qwen35Attention(config, scope / "self_attn", cache)
        self.post_attention_layernorm = RmsNorm(scope / "post_attention_layernorm", width, eps, one_plus=True)
        self.mlp = self.load_mlp(config, scope / "mlp")

    def load_mlp(self, config: Any, scope: Scope) -> Callable[..., Tensor]:
        return GatedMlp(scope, config.hidden_size, config.hidden_act)

    def __call__(self, hidden: Tensor, rotation: Tensor, batch: ForwardBatch) -> None:
        if self.is_recurrent:
            self.linear_attn(self.input_layernorm(hidden), batch, residual=hidden)
        else:
            self.self_attn(self.input_layernorm(hidden), rotation, batch, residual=hidden)
        self.mlp(self.post_attention_layernorm(hidden), batch.adapters, residual=hidden)


class Qwen35MoeDecoderLayer(Qwen35DecoderLayer):
    def load_mlp(self, config: Any, scope: Scope) -> Callable[..., Tensor]:
        return Qwen35SparseMoeBlock(config, scope)


class Qwen35(Llama):
    layer_class = Qwen35DecoderLayer

    @classmethod
    def kv_cache_spec(cls, config: Any, parallel: TensorParallel = ONE_RANK) -> KvCacheSpec:
        text = config.get_text_config()
        for name, served in _SETTINGS.items():
            if (value := getattr(text, name, served[0])) not in served:
                raise CannotLoad(f"Qwen3.5 with {name} = {value} is not supported")
        attention, recurrence = parallel.own_hybrid_heads(cls.attention_heads(text), delta_heads(text))
        kinds = {"full_attention": FullAttention(attention), "linear_attention": Recurrent(recurrence)}
        if unknown := set(text.layer_types) - set(kinds):
            raise CannotLoad(f"Qwen3.5 with layers of the type {min(unknown)} is not supported")
        caches = [LayerCache(layer, kinds[name]) for layer, name in enumerate(text.layer_types)]
        return KvCacheSpec(caches, text.max_position_embeddings)

    @staticmethod
    def attention_heads(config: Any) -> Heads:
        rotary_dim = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))
        if not 0 < rotary_dim <= config.head_dim:
            raise CannotLoad(f"the config turns {rotary_dim} of a head's {config.head_dim} features")
        return dataclasses.replace(Llama.attention_heads(config), rotary_dim=rotary_dim)

    def load_norm(self, module: Scope) -> Callable[[Tensor], Tensor]:
        return RmsNorm(module, self.hidden_size, self.config.rms_norm_eps, one_plus=True)

    def rotary_axis(self, frequency: int) -> int:
        return interleaved_axis(frequency, self.config.rope_parameters.get("mrope_section", (11, 11, 10)))


class Qwen35Moe(Qwen35):
    layer_class = Qwen35MoeDecoderLayer
