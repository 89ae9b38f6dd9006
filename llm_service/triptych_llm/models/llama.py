"""The Llama decoder. Qwen2 is the same with biases, and SmolVLM with other tensor names."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triptych_kernels import CannotLoad, Heads, Kernels, KvCache, PagedAttention
from triptych_kernels.weights import Weights
from triptych_llm.models.rotary import rotation_table


class _Layer:
    def __init__(self, kernels: Kernels, weights: Weights, name: str) -> None:
        self.attention_norm = kernels.place(weights[f"{name}.input_layernorm.weight"])
        self.qkv = kernels.linear(*weights.stacked(*(f"{name}.self_attn.{part}_proj" for part in "qkv")))
        self.out = kernels.linear(*weights.stacked(f"{name}.self_attn.o_proj"))
        self.mlp_norm = kernels.place(weights[f"{name}.post_attention_layernorm.weight"])
        gate_and_up = weights.stacked(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
        self.gated = kernels.linear(*gate_and_up, activation="swiglu")
        self.down = kernels.linear(*weights.stacked(f"{name}.mlp.down_proj"))


class LlamaDecoder:
    def __init__(self, config: Any, prefix: str, weights: Weights, kernels: Kernels) -> None:
        """`config` is the checkpoint's whole transformers config."""
        text = config.get_text_config()
        if text.hidden_act != "silu":
            raise CannotLoad(f"the activation {text.hidden_act} is not supported")
        if "sliding_attention" in (getattr(text, "layer_types", None) or ()):
            raise CannotLoad("sliding-window attention is not supported")
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self.kernels = kernels
        self.heads = Heads(text.num_attention_heads, text.num_key_value_heads, head_dim)
        self.layer_count: int = text.num_hidden_layers
        self.max_positions: int = text.max_position_embeddings
        self._eps: float = text.rms_norm_eps

        self._rotations = rotation_table(text, head_dim).to(kernels.device)
        table = weights[f"{prefix}embed_tokens.weight"]
        self._embeddings = table.to(kernels.device, copy=True)  # As stored: lookups widen what they read.
        self._layers = [_Layer(kernels, weights, f"{prefix}layers.{i}") for i in range(self.layer_count)]
        self._norm = kernels.place(weights[f"{prefix}norm.weight"])
        tied = "lm_head.weight" not in weights and (config.tie_word_embeddings or text.tie_word_embeddings)
        head = table if tied else weights["lm_head.weight"]
        self._head = kernels.linear(head)
        self.vocab_size = len(head)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embeddings.index_select(0, tokens).to(self.kernels.dtype)

    def forward(self, x: Tensor, positions: Tensor, attention: PagedAttention, caches: Sequence[KvCache]) -> Tensor:
        """Takes x, [tokens, hidden], through every layer in place."""
        norm, eps = self.kernels.rms_norm, self._eps
        rotation = self._rotations.index_select(0, positions)
        for layer, cache in zip(self._layers, caches, strict=True):
            queries = attention.rotate_and_store(layer.qkv(norm(x, layer.attention_norm, eps)), rotation, cache)
            layer.out(attention.attend(queries, cache), add_to=x)
            layer.down(layer.gated(norm(x, layer.mlp_norm, eps)), add_to=x)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self.kernels.rms_norm(x, self._norm, self._eps)).float()
