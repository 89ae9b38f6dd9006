"""A mixture of experts as backends see it: many gated MLPs of one shape, of which each token takes a few."""

from typing import NamedTuple, Protocol

from torch import Tensor

from triptych_kernels.quantized_weight import QuantizedWeight


class ExpertWeights(NamedTuple):
    """One expert, as the checkpoint stores it. It lives only while its layer loads."""

    gate_up: Tensor | QuantizedWeight  # [2 * inner, width]: the gates, and then the ups.
    down: Tensor | QuantizedWeight  # [width, inner]


class Routing(NamedTuple):
    expert_ids: Tensor  # int64 [tokens, top_k]. Those of one token differ.
    weights: Tensor  # float32 [tokens, top_k]


class ExpertBank(Protocol):
    """One layer's experts, in the form that their backend multiplies fastest."""

    def __call__(self, x: Tensor, routing: Routing, add_to: Tensor | None = None) -> Tensor:
        """The weighted sum of each token's experts. With `add_to`, adds that in place and returns `add_to`.

        It reads no other expert's weights.
        """
