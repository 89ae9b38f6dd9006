"""The decoder of Llama 3.2 Vision: Llama with gated cross-attention layers between its own."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from triptych_kernels import Heads, Kernels, KvCache
from triptych_kernels.layers import RmsNorm, gated
from triptych_kernels.weights import Weights
from triptych_llm.models.base import Batch, Cross
from triptych_llm.models.llama import LlamaDecoder, load_mlp


class _CrossLayer:
    def __init__(self, kernels: Kernels, weights: Weights, name: str, heads: Heads, eps: float) -> None:
        self._kernels, self._eps, attention = kernels, eps, f"{name}.cross_attn"
        self._norm = RmsNorm(kernels, weights, f"{name}.input_layernorm", eps)
        self._query = kernels.linear(*weights.stacked(f"{attention}.q_proj"))
        self._query_norms = kernels.place(weights[f"{attention}.q_norm.weight"].expand(heads.query, -1))
        self._kv = kernels.linear(*weights.stacked(f"{attention}.k_proj", f"{attention}.v_proj"))
        self._key_norms = kernels.place(weights[f"{attention}.k_norm.weight"].expand(heads.kv, -1))
        self._out = gated(kernels.linear(*weights.stacked(f"{attention}.o_proj")), weights[f"{attention}_attn_gate"])
        self._mlp_norm, self._gated, down = load_mlp(kernels, weights, name)
        self._down = gated(down, weights[f"{attention}_mlp_gate"])

    def project(self, rows: Tensor) -> Tensor:
        return self._kernels.rms_norm_heads(self._kv(rows), self._key_norms, self._eps)

    def __call__(self, tokens: Tensor, cross: Cross, cache: KvCache) -> None:
        """In place. Tokens of a request with no image pass by."""
        x = tokens.index_select(0, cross.at)
        queries = self._kernels.rms_norm_heads(self._query(self._norm(x)), self._query_norms, self._eps)
        self._out(cross.attention.attend(queries, cache), add_to=x)
        mixed = self._down(self._gated(self._kernels.rms_norm(x, self._mlp_norm, self._eps)))
        tokens.index_copy_(0, cross.at, x.addcmul_(mixed, cross.follows_media))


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
        done = 0  # Of the layers with self-attention.
        if batch.cross:
            for index, (number, layer) in enumerate(self._cross_layers.items()):
                self._stack(x, rotation, batch.attention, caches, range(done, number - index))
                layer(x, batch.cross, caches[index])
                done = number - index
        self._stack(x, rotation, batch.attention, caches, range(done, self.shape.layers))
        return x
