"""The decoder of Llama 3.2 Vision: Llama with gated cross-attention layers between its own."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from triptych_kernels import Heads, Kernels, KvCache
from triptych_kernels.layers import RmsNorm, gated
from triptych_kernels.weights import Weights
from triptych_llm.models.base import Batch, Cross
from triptych_llm.models.llama import LlamaDecoder, Mlp


class _CrossLayer:
    def __init__(self, kernels: Kernels, weights: Weights, name: str, heads: Heads, eps: float) -> None:
        self._kernels, self._eps, attention = kernels, eps, f"{name}.cross_attn"
        self._norm = RmsNorm(kernels, weights, f"{name}.input_layernorm", eps)
        self._query = kernels.linear(*weights.stacked(f"{attention}.q_proj"))
        self._query_norms = kernels.place(weights[f"{attention}.q_norm.weight"].expand(heads.query, -1))
        self._kv = kernels.linear(*weights.stacked(f"{attention}.k_proj", f"{attention}.v_proj"))
        self._key_norms = kernels.place(weights[f"{attention}.k_norm.weight"].expand(heads.kv, -1))
        self._out = gated(kernels.linear(*weights.stacked(f"{attention}.o_proj")), weights[f"{attention}_attn_gate"])
        self._mlp = gated(Mlp(kernels, weights, name, eps), weights[f"{attention}_mlp_gate"])

    def project(self, rows: Tensor) -> Tensor:
        return self._kernels.rms_norm_heads(self._kv(rows), self._key_norms, self._eps)

    def __call__(self, tokens: Tensor, cross: Cross, cache: KvCache) -> None:
        """In place. Tokens of a request with no image pass by."""
        x = tokens.index_select(0, cross.at)
        queries = self._kernels.rms_norm_heads(self._query(self._norm(x)), self._query_norms, self._eps)
        self._out(cross.attention.attend(queries, cache), add_to=x)
        tokens.index_copy_(0, cross.at, x.addcmul_(self._mlp(x), cross.follows_media))


class MllamaDecoder(LlamaDecoder):
    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, weights, kernels)
        text = config.text_config
        self._cross_layers = {
            number: _CrossLayer(kernels, weights, f"{self._prefix}layers.{number}", self.shape.heads, text.rms_norm_eps)
            for number in range(text.num_hidden_layers)
            if number in text.cross_attention_layers
        }

    def project_rows(self, rows: Tensor) -> Iterable[Tensor]:
        return (layer.project(rows) for layer in self._cross_layers.values())

    def forward(self, batch: Batch, caches: Sequence[KvCache]) -> Tensor:
        x, rotation = self._embed(batch.tokens), self._rotary(batch.positions)
        own, cross_caches = zip(self._layers, caches, strict=True), iter(caches)
        for number in range(self.shape.layers + self.shape.cross_layers):
            if number not in self._cross_layers:
                layer, cache = next(own)
                layer(x, rotation, batch.attention, cache)
            elif batch.cross:
                self._cross_layers[number](x, batch.cross, next(cross_caches))
        return x
