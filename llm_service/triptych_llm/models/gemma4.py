"""Gemma 4: Gemma 3 with plain norms, wider heads in the layers of full attention, and more by the model's size.

E2B and E4B give each layer an embedding of its own, and their last layers attend to earlier layers' keys and values.
In 31B and 26B-A4B, full attention has one projection for keys and values, and 26B-A4B has experts beside its MLP.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych_common.models.families.gemma4 import BUDGETS
from triptych_kernels import CannotLoad, Heads, Layer
from triptych_kernels.experts import Routing
from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.attention import self_attention, shared_attention
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import KvCacheSpec, LayerCache
from triptych_llm.layers.embedding import Embedding
from triptych_llm.layers.experts import Experts, Router
from triptych_llm.layers.linear import HeadParallelLinear, ReplicatedLinear, RowParallelLinear
from triptych_llm.layers.mlp import GatedMlp
from triptych_llm.layers.norms import HeadRmsNorm, RmsNorm
from triptych_llm.layers.parallel import ONE_RANK, TensorParallel
from triptych_llm.layers.scope import Scope
from triptych_llm.layers.skipping import SkippingLayers
from triptych_llm.models.gemma3 import Gemma3, attention_kind


class Gemma4Attention:
    """Queries, keys and values are all normalised, the values without a weight."""

    def __init__(self, config: Any, scope: Scope, cache: LayerCache, k_eq_v: bool) -> None:
        heads = cache.kind.heads
        queries = (config.num_attention_heads * heads.dim, config.hidden_size)
        keys = (config.num_key_value_heads * heads.dim, config.hidden_size)
        projections = {"q_proj": queries, "k_proj": keys} | ({} if k_eq_v else {"v_proj": keys})
        scope.check_shapes(**projections, o_proj=queries[::-1])
        self.qkv_proj = HeadParallelLinear(scope, *projections, head_dim=heads.dim)
        self.qkv_norm = HeadRmsNorm(
            scope, heads.dim, config.rms_norm_eps, q_norm=heads.query, k_norm=heads.kv, unweighted=heads.kv
        )
        self.o_proj = RowParallelLinear(scope, "o_proj")
        self.k_eq_v = k_eq_v
        self.cache = cache

    def __call__(self, x: Tensor, rotation: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(x, batch.adapters)
        if self.k_eq_v:  # They are equal only until their norms and the rotation, so the cache holds both.
            qkv = torch.cat([qkv, qkv[:, self.cache.kind.heads.query_width :]], dim=1)
        return self.o_proj(self_attention(self.qkv_norm(qkv), rotation, batch, self.cache), batch.adapters)


class Gemma4SharedAttention:
    """Attention with only queries of its own. `cache` is an earlier layer's."""

    def __init__(self, config: Any, scope: Scope, cache: LayerCache) -> None:
        heads = cache.kind.heads
        queries = (config.num_attention_heads * heads.dim, config.hidden_size)
        scope.check_shapes(q_proj=queries, o_proj=queries[::-1])
        scope.skip("k_proj", "v_proj", "k_norm")  # The releases have them, though no implementation uses them.
        self.q_proj = HeadParallelLinear(scope, "q_proj", head_dim=heads.dim)
        self.q_norm = HeadRmsNorm(scope, heads.dim, config.rms_norm_eps, q_norm=heads.query)
        self.o_proj = RowParallelLinear(scope, "o_proj")
        self.cache = cache

    def __call__(self, x: Tensor, rotation: Tensor, batch: ForwardBatch) -> Tensor:
        queries = self.q_norm(self.q_proj(x, batch.adapters))
        return self.o_proj(shared_attention(queries, rotation, batch, self.cache), batch.adapters)


class Gemma4Router:
    """It has a norm of its own, and a learned factor for each expert."""

    def __init__(self, config: Any, scope: Scope) -> None:
        width = config.hidden_size
        self.kernels = scope.kernels
        self.eps = config.rms_norm_eps
        self.scale = (scope.tensor("scale", width).float() * width**-0.5).to(self.kernels.device)
        self.proj = Router(scope / "proj", config.num_experts, width, config.top_k_experts)
        self.per_expert_scale = scope.tensor("per_expert_scale", config.num_experts).float().to(self.kernels.device)

    def __call__(self, hidden: Tensor, adapters: AdapterPlan | None) -> Routing:
        expert_ids, weights = self.proj(self.kernels.rms_norm(hidden, self.scale, self.eps), adapters)
        return Routing(expert_ids, weights.mul_(self.per_expert_scale[expert_ids]))


class Gemma4MoeBlock:
    """Experts, whose output is added to the MLP's. `scope` is the layer's."""

    def __init__(self, config: Any, scope: Scope) -> None:
        self.post_feedforward_layernorm_1 = _norm(config, scope / "post_feedforward_layernorm_1")
        self.router = Gemma4Router(config, scope / "router")
        self.pre_feedforward_layernorm_2 = _norm(config, scope / "pre_feedforward_layernorm_2")
        self.experts = Experts(
            scope / "experts",
            config.num_experts,
            config.hidden_size,
            config.moe_intermediate_size,
            config.hidden_activation,
        )
        self.post_feedforward_layernorm_2 = _norm(config, scope / "post_feedforward_layernorm_2")

    def __call__(self, hidden: Tensor, mlp_output: Tensor, adapters: AdapterPlan | None) -> Tensor:
        routed = self.experts(self.pre_feedforward_layernorm_2(hidden), *self.router(hidden, adapters))
        return self.post_feedforward_layernorm_2(routed, residual=self.post_feedforward_layernorm_1(mlp_output))


class Gemma4PerLayerBlock:
    """Gates the layer's own embedding of each token, and adds it to `hidden`. Every rank computes all of it."""

    def __init__(self, config: Any, scope: Scope) -> None:
        shape = (config.hidden_size_per_layer_input, config.hidden_size)
        scope.check_shapes(per_layer_input_gate=shape, per_layer_projection=shape[::-1])
        self.per_layer_input_gate = ReplicatedLinear(scope, "per_layer_input_gate", "gelu_tanh")
        self.per_layer_projection = ReplicatedLinear(scope, "per_layer_projection")
        self.post_per_layer_input_norm = _norm(config, scope / "post_per_layer_input_norm")

    def __call__(self, hidden: Tensor, per_layer_input: Tensor, adapters: AdapterPlan | None) -> None:
        gated = self.per_layer_input_gate(hidden, adapters).mul_(per_layer_input)
        self.post_per_layer_input_norm(self.per_layer_projection(gated, adapters), residual=hidden)


class Gemma4DecoderLayer:
    def __init__(self, config: Any, scope: Scope, layer: int, cache: LayerCache) -> None:
        """`config` is this layer's own, and `cache` may be another layer's."""
        self.layer = layer
        self.layer_type = config.layer_types[layer]
        k_eq_v = config.attention_k_eq_v and self.layer_type == "full_attention"
        self.input_layernorm = _norm(config, scope / "input_layernorm")
        self.self_attn = (
            Gemma4Attention(config, scope / "self_attn", cache, k_eq_v)
            if cache.layer == layer
            else Gemma4SharedAttention(config, scope / "self_attn", cache)
        )
        self.post_attention_layernorm = _norm(config, scope / "post_attention_layernorm")
        self.pre_feedforward_layernorm = _norm(config, scope / "pre_feedforward_layernorm")
        self.mlp = GatedMlp(scope / "mlp", config.hidden_size, config.hidden_activation)
        self.moe_block = Gemma4MoeBlock(config, scope) if config.enable_moe_block else None
        self.post_feedforward_layernorm = _norm(config, scope / "post_feedforward_layernorm")
        self.per_layer_block = Gemma4PerLayerBlock(config, scope) if config.hidden_size_per_layer_input else None
        self.layer_scalar = scope.tensor("layer_scalar", 1).item()

    def __call__(self, hidden: Tensor, inputs: Mapping[str | int, Tensor], batch: ForwardBatch) -> None:
        """`inputs` has the rotation for each type of layer, and any embedding for each layer's number."""
        attended = self.self_attn(self.input_layernorm(hidden), inputs[self.layer_type], batch)
        self.post_attention_layernorm(attended, residual=hidden)
        fed_forward = self.mlp(self.pre_feedforward_layernorm(hidden), batch.adapters)
        if self.moe_block:
            fed_forward = self.moe_block(hidden, fed_forward, batch.adapters)
        self.post_feedforward_layernorm(fed_forward, residual=hidden)
        if self.per_layer_block:
            self.per_layer_block(hidden, inputs[self.layer], batch.adapters)
        hidden.mul_(self.layer_scalar)


class Gemma4PerLayerEmbeddings:
    """Each layer's own embedding of a token: partly from a table, and partly projected from the first layer's input."""

    def __init__(self, config: Any, model: Scope, vocab_size: int) -> None:
        self.size = config.hidden_size_per_layer_input
        self.pad_token_id = config.pad_token_id or 0
        total = config.num_hidden_layers * self.size
        model.check_shapes(per_layer_model_projection=(total, config.hidden_size))
        self.embed_tokens_per_layer = Embedding(model / "embed_tokens_per_layer", total)
        if (rows := self.embed_tokens_per_layer.num_embeddings) < vocab_size:
            raise CannotLoad(f"embed_tokens_per_layer has only {rows} of the vocabulary's {vocab_size} tokens")
        self.per_layer_model_projection = ReplicatedLinear(model, "per_layer_model_projection")
        self.per_layer_projection_norm = RmsNorm(model / "per_layer_projection_norm", self.size, config.rms_norm_eps)

    def __call__(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """[layers, tokens, size]. In the table, a media embedding counts as padding."""
        token_ids = batch.token_ids
        if batch.media:
            token_ids = token_ids.index_fill(0, batch.media.token_indices, self.pad_token_id)
        looked_up = self.embed_tokens_per_layer(token_ids, batch.adapters)
        projected = self.per_layer_model_projection(hidden, batch.adapters).mul_(hidden.shape[1] ** -0.5)
        both = self.per_layer_projection_norm(projected.view(-1, self.size))
        both.add_(looked_up.view(-1, self.size) * self.size**0.5).mul_(2**-0.5)
        return both.view(len(hidden), -1, self.size).transpose(0, 1).contiguous()


class Gemma4(Gemma3):
    """If the config asks for it, an image's tokens see each other, but only in the layers with a window."""

    @classmethod
    def kv_cache_spec(cls, config: Any, parallel: TensorParallel = ONE_RANK) -> KvCacheSpec:
        """A layer with no cache shares that of the last layer of its type that has one."""
        text = config.get_text_config()
        if text.use_bidirectional_attention == "all":
            raise CannotLoad('with use_bidirectional_attention "all" it is no causal model, and generates no text')
        two_way = text.use_bidirectional_attention == "vision" and text is not config
        num_own = text.num_hidden_layers - text.num_kv_shared_layers
        if set(text.layer_types[: max(0, num_own)]) != set(text.layer_types):
            raise CannotLoad("num_kv_shared_layers leaves some type of layer with no keys and values to share")
        caches = []
        for layer in range(num_own):
            own = text.per_layer_config[layer]
            heads = parallel.own_heads(Heads(own.num_attention_heads, own.num_key_value_heads, own.head_dim, scale=1.0))
            has_window = text.layer_types[layer] == "sliding_attention"
            caches.append(LayerCache(layer, attention_kind(own, layer, heads, two_way and has_window)))
        last_of_type = {text.layer_types[cache.layer]: cache for cache in caches}
        shared = [last_of_type[layer_type] for layer_type in text.layer_types[num_own:]]
        return KvCacheSpec(caches, text.max_position_embeddings, shared, max(BUDGETS) if two_way else 0)

    def load_layers(self, model: Scope) -> list[Layer]:
        config = self.config
        if config.hidden_activation != "gelu_pytorch_tanh":
            raise CannotLoad(f"the activation {config.hidden_activation} is not supported")
        self.per_layer_embeddings = (
            Gemma4PerLayerEmbeddings(config, model, self.input_vocab_size)
            if config.hidden_size_per_layer_input
            else None
        )
        caches = [*self.cache_spec.layers, *self.cache_spec.shared]
        return [
            Gemma4DecoderLayer(config.per_layer_config[layer], model / "layers" / layer, layer, cache)
            for layer, cache in enumerate(caches)
        ]

    def load_norm(self, module: Scope) -> RmsNorm:
        return _norm(self.config, module)

    def join_layers(self, layers: Sequence[Layer]) -> Layer:
        """Layers that store nothing matter only to the tokens whose logits are wanted. In E2B they are most of it."""
        num_storing = len(self.cache_spec.layers)
        if num_storing == len(layers):
            return super().join_layers(layers)
        return SkippingLayers(self.kernels, self.hidden_size, layers, layers[:num_storing], layers[num_storing:])

    def forward(self, batch: ForwardBatch) -> Tensor:
        hidden = self.embed(batch)
        inputs = self.rotary_emb(batch.positions)
        if self.per_layer_embeddings:
            inputs |= dict(enumerate(self.per_layer_embeddings(hidden, batch)))
        self.run_layers(hidden, inputs, batch)
        return hidden


def _norm(config: Any, module: Scope) -> RmsNorm:
    return RmsNorm(module, config.hidden_size, config.rms_norm_eps)
