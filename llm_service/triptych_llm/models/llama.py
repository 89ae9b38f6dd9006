"""Llama, which is also the decoder of SmolVLM, and the base of most other decoders."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from triptych_kernels import CannotLoad, Heads, Layer
from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.attention import self_attention, store_kv
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import CacheKind, FullAttention, KvCacheSpec, LayerCache
from triptych_llm.layers.embedding import Embedding
from triptych_llm.layers.linear import HeadParallelLinear, ParallelLmHead, RowParallelLinear
from triptych_llm.layers.mlp import GatedMlp
from triptych_llm.layers.norms import RmsNorm
from triptych_llm.layers.parallel import ONE_RANK, TensorParallel
from triptych_llm.layers.rotary import RotaryEmbedding
from triptych_llm.layers.scope import Scope
from triptych_llm.layers.skipping import SkippingLayers
from triptych_llm.models.base import Decoder

# Where checkpoints keep the text model and its head, by family and by the version of transformers that saved them.
_MODEL_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.", "thinker.model.", "model.")
_HEAD_PREFIXES = ("lm_head.", "language_model.lm_head.", "thinker.lm_head.")
_BARE_PREFIXES = ("language_model.", "text_model.", "")  # In a model that was saved without its head.


def check_attention_shapes(config: Any, scope: Scope, head_dim: int) -> None:
    queries = (config.num_attention_heads * head_dim, config.hidden_size)
    keys = (config.num_key_value_heads * head_dim, config.hidden_size)
    scope.check_shapes(q_proj=queries, k_proj=keys, v_proj=keys, o_proj=queries[::-1])


class LlamaAttention:
    def __init__(self, config: Any, scope: Scope, cache: LayerCache) -> None:
        check_attention_shapes(config, scope, cache.kind.heads.dim)
        self.qkv_proj = HeadParallelLinear(scope, "q_proj", "k_proj", "v_proj", head_dim=cache.kind.heads.dim)
        self.o_proj = RowParallelLinear(scope, "o_proj")
        self.cache = cache

    def __call__(self, x: Tensor, rotation: Tensor, batch: ForwardBatch, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, it adds its output to that, in place, and returns it."""
        return self.o_proj(self_attention(self.qkv(x, batch), rotation, batch, self.cache), batch.adapters, residual)

    def qkv(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.qkv_proj(x, batch.adapters)

    def store_kv(self, x: Tensor, rotation: Tensor, batch: ForwardBatch) -> None:
        store_kv(self.qkv(x, batch), rotation, batch, self.cache)


class LlamaDecoderLayer:
    """Attention and an MLP, each of which adds to `hidden` in place."""

    attention_class: type[LlamaAttention] = LlamaAttention

    def __init__(self, config: Any, scope: Scope, cache: LayerCache) -> None:
        width = config.hidden_size
        self.input_layernorm = RmsNorm(scope / "input_layernorm", width, config.rms_norm_eps)
        self.self_attn = self.attention_class(config, scope / "self_attn", cache)
        self.post_attention_layernorm = RmsNorm(scope / "post_attention_layernorm", width, config.rms_norm_eps)
        self.mlp = self.load_mlp(config, scope / "mlp", cache.layer)

    def load_mlp(self, config: Any, scope: Scope, layer: int) -> Callable[..., Tensor]:
        return GatedMlp(scope, config.hidden_size, config.hidden_act)

    def __call__(self, hidden: Tensor, rotation: Tensor, batch: ForwardBatch) -> None:
        self.self_attn(self.input_layernorm(hidden), rotation, batch, residual=hidden)
        self.mlp(self.post_attention_layernorm(hidden), batch.adapters, residual=hidden)

    def store_kv(self, hidden: Tensor, rotation: Tensor, batch: ForwardBatch) -> None:
        self.self_attn.store_kv(self.input_layernorm(hidden), rotation, batch)


class Llama(Decoder):
    """Each part comes from a method of its own, which a relative may override."""

    layer_class: Callable[[Any, Scope, LayerCache], Layer] = LlamaDecoderLayer

    def __init__(self, config: Any, scope: Scope) -> None:
        super().__init__(config, scope)
        self.config = config.get_text_config()
        self.hidden_size = self.config.hidden_size
        model = scope / scope.weights.find(*_MODEL_PREFIXES, *_BARE_PREFIXES).rstrip(".")
        head = scope / scope.weights.find(*_HEAD_PREFIXES).rstrip(".")
        tied = any(getattr(each, "tie_word_embeddings", False) for each in (config, self.config))
        if tied and not head.exists():
            head = model / "embed_tokens"
        elif not head.exists():
            raise CannotLoad(
                "the checkpoint has no lm_head, and its config does not tie that to the embeddings; "
                "a model that was saved without its head cannot generate"
            )

        self.rotary_emb = self.load_rotary()
        self.embed_tokens = Embedding(model / "embed_tokens", self.hidden_size)
        self.input_vocab_size = self.embed_tokens.num_embeddings
        self.layers = self.load_layers(model)
        self.norm = self.load_norm(model / "norm")
        self.lm_head = ParallelLmHead(head, self.hidden_size, self.input_vocab_size)

        self.vocab_size = self.lm_head.vocab_size
        self.run_layers = self.join_layers(self.layers)
        self.skips_unused_tokens = isinstance(self.run_layers, SkippingLayers)

    @classmethod
    def kv_cache_spec(cls, config: Any, parallel: TensorParallel = ONE_RANK) -> KvCacheSpec:
        text = config.get_text_config()
        heads = parallel.own_heads(cls.attention_heads(text))
        caches = [LayerCache(layer, cls.cache_kind(text, layer, heads)) for layer in range(text.num_hidden_layers)]
        return KvCacheSpec(caches, text.max_position_embeddings)

    @staticmethod
    def attention_heads(config: Any) -> Heads:
        """Those of all ranks together."""
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return Heads(config.num_attention_heads, config.num_key_value_heads, head_dim)

    @staticmethod
    def cache_kind(config: Any, layer: int, heads: Heads) -> CacheKind:
        return FullAttention(heads)

    def load_layers(self, model: Scope) -> list[Layer]:
        return [self.load_layer(model / "layers" / cache.layer, cache) for cache in self.cache_spec.layers]

    def load_layer(self, scope: Scope, cache: LayerCache) -> Layer:
        return self.layer_class(self.config, scope, cache)

    def join_layers(self, layers: Sequence[Layer]) -> Layer:
        """Of the last layer, most tokens need only the keys and values. On a GPU, more launches would cost as much."""
        last = layers[-1] if layers else None
        on_cpu = self.kernels.device.type == "cpu"
        if on_cpu and isinstance(last, LlamaDecoderLayer) and not self.cache_spec.cross_layers:
            return SkippingLayers(self.kernels, self.hidden_size, layers, [*layers[:-1], last.store_kv], [last])
        return self.kernels.fuse(layers, self.hidden_size)

    def load_norm(self, module: Scope) -> Callable[[Tensor], Tensor]:
        """The norm before the head."""
        return RmsNorm(module, self.hidden_size, self.config.rms_norm_eps)

    def load_rotary(self) -> Callable[[Tensor], Any]:
        """What turns a batch's positions into the `rotation` that each layer gets."""
        rotary_dim = self.attention_heads(self.config).rotated_dim
        return RotaryEmbedding(self.config, rotary_dim, self.rotary_axis, self.kernels.device)

    def rotary_axis(self, frequency: int) -> int:
        """Which of a token's positions (time, row, column) the nth rotary frequency turns with."""
        return 0

    def embed_text(self, batch: ForwardBatch) -> Tensor:
        return self.embed_tokens(batch.token_ids, batch.adapters)

    def embed(self, batch: ForwardBatch) -> Tensor:
        """The first layer's input."""
        hidden = self.embed_text(batch)
        if batch.media:
            hidden.index_copy_(0, batch.media.token_indices, batch.media.embeddings)
        return hidden

    def forward(self, batch: ForwardBatch) -> Tensor:
        hidden = self.embed(batch)
        self.run_layers(hidden, self.rotary_emb(batch.positions), batch)
        return hidden

    def logits(self, hidden: Tensor, adapters: AdapterPlan | None) -> Tensor:
        return self.lm_head(self.norm(hidden), adapters)
