"""What the runner needs from a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from triptych_kernels import Heads, Kernels, KvCache, PagedAttention


@dataclass(frozen=True)
class Shape:
    """What decides the cost of a decoder's KV cache."""

    heads: Heads
    layers: int  # With self-attention.
    cross_layers: int
    max_positions: int

    @classmethod
    def of(cls, config: Any) -> "Shape":
        if config.model_type == "whisper":
            count, layers = config.decoder_attention_heads, config.decoder_layers
            return cls(Heads(count, count, config.d_model // count), layers, layers, config.max_target_positions)
        text = config.get_text_config()
        dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        cross = sum(number < text.num_hidden_layers for number in getattr(text, "cross_attention_layers", ()))
        heads = Heads(text.num_attention_heads, text.num_key_value_heads, dim)
        return cls(heads, text.num_hidden_layers - cross, cross, text.max_position_embeddings)

    @property
    def packing(self) -> int:
        """How many cross-attention rows fit in the place of one token, which has room for every layer."""
        return self.layers // self.cross_layers if self.cross_layers else 1

    def token_bytes(self, item_bytes: int) -> int:
        return 2 * self.layers * self.heads.kv * self.heads.dim * item_bytes


class Spliced(NamedTuple):
    """Encoder rows that stand in for tokens."""

    at: Tensor
    rows: Tensor  # The embeddings, then any rows for the first layers' outputs, side by side.


class Cross(NamedTuple):
    """The tokens that attend to encoder rows."""

    at: Tensor
    attention: PagedAttention
    follows_media: Tensor  # [tokens, 1]: 0 for text before the first item, and otherwise 1.


class Batch(NamedTuple):
    tokens: Tensor
    positions: Tensor  # [3, tokens]: time, row and column, which for text are equal.
    attention: PagedAttention
    spliced: Spliced | None
    cross: Cross | None


class Decoder(ABC):
    kernels: Kernels
    shape: Shape
    vocab_size: int  # Of the logits.
    input_vocab_size: int

    @abstractmethod
    def forward(self, batch: Batch, caches: Sequence[KvCache]) -> Tensor:
        """Each token's last hidden state. The nth layer of either kind of attention uses the nth cache."""

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor: ...

    def project_rows(self, rows: Tensor) -> Iterable[Tensor]:
        """The keys and values of encoder rows, for each cross-attention layer."""
        return ()
