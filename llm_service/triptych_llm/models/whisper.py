"""Whisper's decoder: learned positions, and cross-attention in every layer."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych_kernels import CannotLoad, Kernels, KvCache
from triptych_kernels.layers import LayerNorm
from triptych_kernels.weights import Weights
from triptych_llm.models.base import Batch, Decoder, Shape

_ROOT = "model.decoder"
_EPS = 1e-5


class _Layer:
    def __init__(self, kernels: Kernels, weights: Weights, name: str) -> None:
        self.own_norm = LayerNorm(kernels, weights, f"{name}.self_attn_layer_norm", _EPS)
        self.qkv = kernels.linear(*weights.stacked(*(f"{name}.self_attn.{part}_proj" for part in "qkv")))
        self.own_out = kernels.linear(*weights.stacked(f"{name}.self_attn.out_proj"))
        self.cross_norm = LayerNorm(kernels, weights, f"{name}.encoder_attn_layer_norm", _EPS)
        self.query = kernels.linear(*weights.stacked(f"{name}.encoder_attn.q_proj"))
        self.kv = kernels.linear(*weights.stacked(*(f"{name}.encoder_attn.{part}_proj" for part in "kv")))
        self.cross_out = kernels.linear(*weights.stacked(f"{name}.encoder_attn.out_proj"))
        self.mlp_norm = LayerNorm(kernels, weights, f"{name}.final_layer_norm", _EPS)
        self.up = kernels.linear(*weights.stacked(f"{name}.fc1"), "gelu")
        self.down = kernels.linear(*weights.stacked(f"{name}.fc2"))


class WhisperDecoder(Decoder):
    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        if config.activation_function != "gelu":
            raise CannotLoad(f"the activation {config.activation_function} is not supported")
        self.kernels, self.shape = kernels, Shape.of(config)
        table = weights[f"{_ROOT}.embed_tokens.weight"]
        self._embeddings = table.to(kernels.device, copy=True)
        self._positions = kernels.place(weights[f"{_ROOT}.embed_positions.weight"])
        self._layers = [_Layer(kernels, weights, f"{_ROOT}.layers.{i}") for i in range(self.shape.layers)]
        self._norm = LayerNorm(kernels, weights, f"{_ROOT}.layer_norm", _EPS)
        self._head = kernels.linear(weights[weights.find("proj_out.weight", f"{_ROOT}.embed_tokens.weight")])
        self.vocab_size = self.input_vocab_size = len(table)
        half = self.shape.heads.dim // 2
        self._no_rotation = torch.tensor([1.0] * half + [0.0] * half, device=kernels.device)

    def project_rows(self, rows: Tensor) -> Iterable[Tensor]:
        return (layer.kv(rows) for layer in self._layers)

    def forward(self, batch: Batch, caches: Sequence[KvCache]) -> Tensor:
        x = self._positions.index_select(0, batch.positions[0]).add_(self._embeddings.index_select(0, batch.tokens))
        attention, rotation = batch.attention, self._no_rotation.repeat(len(x), 1)
        for layer, cache in zip(self._layers, caches, strict=True):
            queries = attention.rotate_and_store(layer.qkv(layer.own_norm(x)), rotation, cache)
            layer.own_out(attention.attend(queries, cache), add_to=x)
            if batch.cross:  # Every token has a window, except in a trial step.
                layer.cross_out(batch.cross.attention.attend(layer.query(layer.cross_norm(x)), cache), add_to=x)
            layer.down(layer.up(layer.mlp_norm(x)), add_to=x)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x)).float()
