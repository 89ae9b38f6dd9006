"""What the model runner needs from a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.adapters import DecoderAdapters
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import KvCacheSpec, LayerCache
from triptych_llm.layers.kv_scales import KvScales
from triptych_llm.layers.parallel import ONE_RANK, TensorParallel
from triptych_llm.layers.scope import Scope


class Decoder(ABC):
    """A language model: tokens and media embeddings in, logits out."""

    hidden_size: int
    vocab_size: int  # Of the logits.
    input_vocab_size: int  # Which is larger if some tokens are never generated.
    skips_unused_tokens = False  # Whether only a batch's `outputs` pass through its last layers.

    def __init__(self, config: Any, scope: Scope) -> None:
        """`config` and `scope` are those of the whole checkpoint."""
        self.kernels = scope.kernels
        self.adapters = scope.adapters or DecoderAdapters([], scope.kernels)
        self.cache_spec = self.kv_cache_spec(config, scope.parallel)
        self.kv_scales: dict[LayerCache, KvScales] = {}  # Of an FP8 cache, where the checkpoint has them.

    @classmethod
    @abstractmethod
    def kv_cache_spec(cls, config: Any, parallel: TensorParallel = ONE_RANK) -> KvCacheSpec:
        """Each layer's cache on one rank. It needs no weights."""

    @abstractmethod
    def forward(self, batch: ForwardBatch) -> Tensor:
        """Each token's last hidden state."""

    @abstractmethod
    def logits(self, hidden: Tensor, adapters: AdapterPlan | None) -> Tensor:
        """Float32 [tokens, vocab_size]."""

    def cross_kv(self, embeddings: Tensor, adapters: AdapterPlan | None) -> Iterable[tuple[LayerCache, Tensor]]:
        """For each cross-attention layer, the keys and values of these media embeddings, side by side."""
        return ()

    def align(self, batch: ForwardBatch, heads: Sequence[Sequence[int]], pages: Tensor, num_embeddings: int) -> Tensor:
        """Computes a batch of one whole sequence, and gives the mean of these cross-attention heads' alignment scores.

        Each head is a layer and a number. The scores are for the first `num_embeddings` of those in `pages`.
        """
        raise NotImplementedError
