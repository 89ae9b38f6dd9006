"""Whisper's decoder: learned positions, and cross-attention to the audio in every layer."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych_kernels import CannotLoad, Heads
from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.alignment import alignment_scores
from triptych_llm.layers.attention import cross_attention, self_attention
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import CrossAttention, FullAttention, KvCacheSpec, LayerCache
from triptych_llm.layers.embedding import Embedding
from triptych_llm.layers.linear import ColumnParallelLinear, HeadParallelLinear, ParallelLmHead, RowParallelLinear
from triptych_llm.layers.norms import LayerNorm
from triptych_llm.layers.parallel import ONE_RANK, TensorParallel
from triptych_llm.layers.rotary import NoRotation
from triptych_llm.layers.scope import Scope
from triptych_llm.models.base import Decoder

_EPS = 1e-5


def _check_shapes(layer: Scope, width: int) -> None:
    square = (width, width)
    for attention in ("self_attn", "encoder_attn"):
        (layer / attention).check_shapes(q_proj=square, k_proj=square, v_proj=square, out_proj=square)
    inner, _ = (layer / "fc1").matrix_shape()
    layer.check_shapes(fc1=(inner, width), fc2=(width, inner))


class WhisperSelfAttention:
    def __init__(self, scope: Scope, cache: LayerCache) -> None:
        self.qkv_proj = HeadParallelLinear(scope, "q_proj", "k_proj", "v_proj", head_dim=cache.kind.heads.dim)
        self.out_proj = RowParallelLinear(scope, "out_proj")
        self.cache = cache

    def __call__(self, x: Tensor, rotation: Tensor, batch: ForwardBatch, residual: Tensor) -> None:
        qkv = self.qkv_proj(x, batch.adapters)
        self.out_proj(self_attention(qkv, rotation, batch, self.cache), batch.adapters, residual)


class WhisperCrossAttention:
    def __init__(self, scope: Scope, cache: LayerCache) -> None:
        self.q_proj = HeadParallelLinear(scope, "q_proj", head_dim=cache.kind.heads.dim)
        self.kv_proj = HeadParallelLinear(scope, "k_proj", "v_proj", head_dim=cache.kind.heads.dim)
        self.out_proj = RowParallelLinear(scope, "out_proj")
        self.cache = cache

    def __call__(self, x: Tensor, batch: ForwardBatch, residual: Tensor) -> Tensor:
        queries = self.q_proj(x, batch.adapters)
        self.out_proj(cross_attention(queries, batch, self.cache), batch.adapters, residual)
        return queries


class WhisperDecoderLayer:
    """Self-attention, cross-attention and an MLP, each of which adds to `hidden` in place. Every token has audio."""

    def __init__(self, scope: Scope, width: int, self_cache: LayerCache, cross_cache: LayerCache) -> None:
        _check_shapes(scope, width)
        self.self_attn_layer_norm = LayerNorm(scope / "self_attn_layer_norm", width, _EPS)
        self.self_attn = WhisperSelfAttention(scope / "self_attn", self_cache)
        self.encoder_attn_layer_norm = LayerNorm(scope / "encoder_attn_layer_norm", width, _EPS)
        self.encoder_attn = WhisperCrossAttention(scope / "encoder_attn", cross_cache)
        self.final_layer_norm = LayerNorm(scope / "final_layer_norm", width, _EPS)
        self.fc1 = ColumnParallelLinear(scope, "fc1", activation="gelu")
        self.fc2 = RowParallelLinear(scope, "fc2")

    def __call__(self, hidden: Tensor, rotation: Tensor, batch: ForwardBatch) -> None:
        self.forward(hidden, rotation, batch)

    def forward(self, hidden: Tensor, rotation: Tensor, batch: ForwardBatch) -> Tensor:
        """Gives the queries of its cross-attention, which a fused layer would keep to itself."""
        self.self_attn(self.self_attn_layer_norm(hidden), rotation, batch, residual=hidden)
        queries = self.encoder_attn(self.encoder_attn_layer_norm(hidden), batch, residual=hidden)
        self.fc2(self.fc1(self.final_layer_norm(hidden), batch.adapters), batch.adapters, residual=hidden)
        return queries


class Whisper(Decoder):
    def __init__(self, config: Any, scope: Scope) -> None:
        if config.activation_function != "gelu":
            raise CannotLoad(f"the activation {config.activation_function} is not supported")
        super().__init__(config, scope)
        self.hidden_size = width = config.d_model
        self.parallel = scope.parallel
        model = scope / scope.weights.find("model.decoder", "decoder")
        head = scope / "proj_out"
        caches = zip(self.cache_spec.self_layers, self.cache_spec.cross_layers, strict=True)

        self.no_rotation = NoRotation(self.cache_spec.heads.dim, self.kernels.device)
        self.embed_tokens = Embedding(model / "embed_tokens", width)
        self.input_vocab_size = self.embed_tokens.num_embeddings
        model.check_shapes(embed_positions=(config.max_target_positions, width))
        self.embed_positions = Embedding(model / "embed_positions", width)
        self.layers = [WhisperDecoderLayer(model / "layers" / own.layer, width, own, cross) for own, cross in caches]
        self.layer_norm = LayerNorm(model / "layer_norm", width, _EPS)
        self.proj_out = ParallelLmHead(head if head.exists() else model / "embed_tokens", width, self.input_vocab_size)

        self.vocab_size = self.proj_out.vocab_size
        self.run_layers = self.kernels.fuse(self.layers, self.hidden_size)

    @classmethod
    def kv_cache_spec(cls, config: Any, parallel: TensorParallel = ONE_RANK) -> KvCacheSpec:
        count = config.decoder_attention_heads
        heads = parallel.own_heads(Heads(count, count, config.d_model // count))
        kinds = FullAttention(heads), CrossAttention(heads)
        caches = [LayerCache(layer, kind) for layer in range(config.decoder_layers) for kind in kinds]
        return KvCacheSpec(caches, config.max_target_positions)

    def cross_kv(self, embeddings: Tensor, adapters: AdapterPlan | None) -> Iterable[tuple[LayerCache, Tensor]]:
        return ((layer.encoder_attn.cache, layer.encoder_attn.kv_proj(embeddings, adapters)) for layer in self.layers)

    def forward(self, batch: ForwardBatch) -> Tensor:
        hidden = self._embed(batch)
        self.run_layers(hidden, self.no_rotation(batch.positions), batch)
        return hidden

    def logits(self, hidden: Tensor, adapters: AdapterPlan | None) -> Tensor:
        return self.proj_out(self.layer_norm(hidden), adapters)

    def align(self, batch: ForwardBatch, heads: Sequence[Sequence[int]], pages: Tensor, num_embeddings: int) -> Tensor:
        own = self.cache_spec.heads
        hidden = self._embed(batch)
        rotation = self.no_rotation(batch.positions)
        total = torch.zeros(len(hidden), num_embeddings, device=hidden.device)
        for number, layer in enumerate(self.layers):
            queries = layer.forward(hidden, rotation, batch).unflatten(1, (own.query, own.dim))
            cache = batch.kv_caches[layer.encoder_attn.cache]
            for rank, head in (divmod(head, own.query) for of_layer, head in heads if of_layer == number):
                if rank == self.parallel.rank:
                    keys = self.kernels.stored_keys(cache, pages, head)[:num_embeddings]
                    total += alignment_scores(queries[:, head], keys)
        return self.parallel.all_reduce(total) / len(heads)

    def _embed(self, batch: ForwardBatch) -> Tensor:
        hidden = self.embed_tokens(batch.token_ids, batch.adapters)
        return hidden.add_(self.embed_positions(batch.positions[0], batch.adapters))
