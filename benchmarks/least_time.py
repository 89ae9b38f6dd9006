"""The least time that a SmolVLM's work can take: its operations or its bytes, over the most that a machine can do.

Only matmuls and attention count, with a multiply-add as two operations. Causal attention counts the pairs that it
sees. The head, and all of the last layer but its keys and values, count only for the tokens that are sampled. A step
reads 16-bit weights, and 32-bit keys and values.
"""

from dataclasses import dataclass
from typing import Any

WEIGHT_BYTES = 2
KV_BYTES = 4


def tile_flops(config: Any) -> int:
    """One tile, through the vision encoder and the connector."""
    vision = config.vision_config
    width = vision.hidden_size
    patches = (vision.image_size // vision.patch_size) ** 2
    layer = 4 * width * width + 2 * width * vision.intermediate_size + 2 * patches * width
    ends = width * (vision.num_channels * vision.patch_size**2 + config.text_config.hidden_size)
    return 2 * patches * (vision.num_hidden_layers * layer + ends)


def decoder_work(config: Any, sequences: int, new_tokens: float, cached_tokens: float) -> tuple[float, float]:
    """The operations and the bytes of one step, in which each sequence samples a token."""
    text = config.text_config
    queries = text.num_attention_heads * text.head_dim
    keys = text.num_key_value_heads * text.head_dim
    layers = text.num_hidden_layers
    kv_weights = text.hidden_size * 2 * keys
    layer = kv_weights + text.hidden_size * (2 * queries + 3 * text.intermediate_size)
    head = text.hidden_size * text.vocab_size
    mean_token = layer + 2 * queries * (cached_tokens + (new_tokens + 1) / 2)  # Multiply-adds in one layer.
    last_token = layer + 2 * queries * (cached_tokens + new_tokens)
    multiply_adds = (layers - 1) * new_tokens * mean_token + (new_tokens - 1) * kv_weights + last_token + head
    size_bytes = WEIGHT_BYTES * (layers * layer + head) + KV_BYTES * sequences * cached_tokens * layers * 2 * keys
    return 2 * sequences * multiply_adds, size_bytes


@dataclass
class LeastTime:
    """A model's transformers config, on a machine with these peaks."""

    config: Any
    flop_per_s: float = 0.0
    bytes_per_s: float = 0.0

    def tiles_s(self, count: int = 1) -> float:
        return count * tile_flops(self.config) / self.flop_per_s

    def prefill_s(self, prompt_tokens: float, sequences: int = 1) -> float:
        return self.step_s(sequences, prompt_tokens, 0)

    def decode_s(self, prompt_tokens: float, output_tokens: int, sequences: int = 1) -> float:
        """From the first token to the last."""
        return sum(self.step_s(sequences, 1, prompt_tokens + step) for step in range(output_tokens - 1))

    def step_s(self, sequences: int, new_tokens: float, cached_tokens: float) -> float:
        flops, size_bytes = decoder_work(self.config, sequences, new_tokens, cached_tokens)
        return max(flops / self.flop_per_s, size_bytes / self.bytes_per_s)
