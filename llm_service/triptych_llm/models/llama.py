"""The Llama decoder. Qwen2 is the same with biases, and Qwen3 with a norm on each head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triptych_kernels import CannotLoad, DecoderLayer, Heads, Kernels, KvCache, Linear
from triptych_kernels.layers import RmsNorm
from triptych_kernels.weights import Weights
from triptych_llm.models.base import Batch, Decoder, Shape
from triptych_llm.models.rotary import Rotary

_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.", "model.")


def load_mlp(kernels: Kernels, weights: Weights, layer: str) -> tuple[Tensor, Linear, Linear]:
    return (
        kernels.place(weights[f"{layer}.post_attention_layernorm.weight"]),
        kernels.linear(*weights.stacked(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"), "swiglu"),
        kernels.linear(*weights.stacked(f"{layer}.mlp.down_proj")),
    )


def _load_layer(kernels: Kernels, weights: Weights, name: str, heads: Heads) -> DecoderLayer:
    head_norms = None
    if f"{name}.self_attn.q_norm.weight" in weights:
        query, key = (weights[f"{name}.self_attn.{part}_norm.weight"] for part in "qk")
        head_norms = kernels.place(torch.stack([query] * heads.query + [key] * heads.kv))
    return DecoderLayer(
        kernels.place(weights[f"{name}.input_layernorm.weight"]),
        kernels.linear(*weights.stacked(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))),
        head_norms,
        kernels.linear(*weights.stacked(f"{name}.self_attn.o_proj")),
        *load_mlp(kernels, weights, name),
    )


class LlamaDecoder(Decoder):
    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        text, prefix = config.get_text_config(), weights.find(*_PREFIXES)
        if text.hidden_act != "silu":
            raise CannotLoad(f"the activation {text.hidden_act} is not supported")
        if "sliding_attention" in (getattr(text, "layer_types", None) or ()):
            raise CannotLoad("sliding-window attention is not supported")
        self.kernels, self.shape, self._prefix = kernels, Shape.of(config), prefix
        self._rotary = Rotary(text, self.shape.heads.dim, kernels.device)
        table = weights[f"{prefix}embed_tokens.weight"]
        self._embeddings = table.to(kernels.device, copy=True)  # As stored: lookups widen what they read.
        layers = [
            _load_layer(kernels, weights, f"{prefix}layers.{number}", self.shape.heads)
            for number in range(text.num_hidden_layers)
            if number not in getattr(text, "cross_attention_layers", ())
        ]
        self._stack = kernels.stack(layers, text.rms_norm_eps)
        self._norm = RmsNorm(kernels, weights, f"{prefix}norm", text.rms_norm_eps)
        own_head = weights.find("lm_head.weight", "language_model.lm_head.weight")
        tied = own_head not in weights and any(getattr(c, "tie_word_embeddings", False) for c in (config, text))
        head = table if tied else weights[own_head]
        self._head = kernels.linear(head)
        self.vocab_size, self.input_vocab_size = len(head), len(table)

    def forward(self, batch: Batch, caches: Sequence[KvCache]) -> Tensor:
        x, rotation, deepstack = self._embed(batch.tokens), self._rotary(batch.positions), []
        if spliced := batch.spliced:
            embeddings, *deepstack = spliced.rows.split(x.shape[1], dim=1)
            x.index_copy_(0, spliced.at, embeddings)
            for number, rows in enumerate(deepstack[: self.shape.layers]):
                self._stack(x, rotation, batch.attention, caches, range(number, number + 1))
                x.index_add_(0, spliced.at, rows)
        self._stack(x, rotation, batch.attention, caches, range(len(deepstack), self.shape.layers))
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x)).float()

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._embeddings.index_select(0, tokens).to(self.kernels.dtype)
