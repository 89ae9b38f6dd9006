"""Gated DeltaNet, whose layers keep a state of fixed size for each sequence in place of keys and values.

A causal convolution and SiLU give each token's query q, key k and value v, and q and k are scaled to unit length.
Each value head has a matrix S of [key_dim, value_dim], which the token updates and then reads:

    S = decay * S                           decay = exp(-rate * softplus(a + dt_bias))
    S = S + outer(k, beta * (v - k @ S))    beta = sigmoid(b)
    out = rms_norm(q @ S / sqrt(key_dim)) * silu(z)
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

NO_SLOT = -1

L2_EPS = 1e-6
"""Added to the squared length of a query or key."""

_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class DeltaHeads:
    """The shape of a Gated DeltaNet layer. Each key head has a query, and serves `group` consecutive value heads."""

    key: int
    value: int
    key_dim: int
    value_dim: int
    conv_size: int  # How many tokens the convolution sees.

    @property
    def group(self) -> int:
        return self.value // self.key

    @property
    def key_width(self) -> int:
        return self.key * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value * self.value_dim

    @property
    def conv_width(self) -> int:
        """Of the queries, keys and values, which are the convolution's channels."""
        return 2 * self.key_width + self.value_width

    @property
    def input_width(self) -> int:
        """Of a token's q, k, v, z, b and a, side by side."""
        return self.conv_width + self.value_width + 2 * self.value

    @property
    def state_bytes(self) -> int:
        """Of one slot of one layer."""
        return _FLOAT32_BYTES * ((self.conv_size - 1) * self.conv_width + self.key_dim * self.value_width)


@dataclass(frozen=True)
class RecurrentState:
    """One layer's slots, in float32. A slot has all that the layer remembers of a sequence."""

    conv: Tensor  # [slots, conv_size - 1, conv_width]: the convolution's last inputs, the oldest first.
    matrices: Tensor  # [slots, value heads, ...]. The rest of the layout is the backend's.


@dataclass(frozen=True)
class StateBatch:
    """Where a step's sequences find their states, and where they leave them.

    A sequence may write the slot that it reads, and several may read one slot. None may write a slot that another
    reads or writes. So a snapshot is a slot that nobody writes again.
    """

    query_starts: NDArray[np.int32]  # [sequences + 1]: sequence i owns rows query_starts[i]:query_starts[i + 1]
    read_slots: NDArray[np.int32]  # [sequences]. With NO_SLOT it starts from zeros.
    write_slots: NDArray[np.int32]  # [sequences]. With NO_SLOT its state is not kept, as for a graph's padding.


@dataclass(frozen=True, eq=False)
class DeltaWeights:
    """A layer's parameters other than its projections: contiguous, in float32 and on the backend's device."""

    conv: Tensor  # [conv_size, conv_width]. The last row is for the token itself.
    rates: Tensor  # [value heads]: exp(A_log).
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value_dim]
    eps: float  # Of the norm.


class RecurrentPlan(Protocol):
    """Gated DeltaNet, planned once for a step and run for each layer."""

    def __call__(self, projected: Tensor, weights: DeltaWeights, state: RecurrentState) -> Tensor:
        """From [tokens, input_width] to [tokens, value_width]. It writes the batch's write slots."""
