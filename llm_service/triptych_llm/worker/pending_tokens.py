"""Tokens that go from one step's sampler to the next step's model without leaving the device."""

from typing import NamedTuple

from torch import Tensor


class PendingToken(NamedTuple):
    """A sequence's newest token, which the host has not seen."""

    drawn: Tensor  # All the tokens of the step that drew it.
    row: int


class PendingTokens(NamedTuple):
    """Those of a batch."""

    token_indices: Tensor
    token_ids: Tensor

    def fill_in(self, batch_token_ids: Tensor) -> None:
        batch_token_ids.index_copy_(0, self.token_indices, self.token_ids)
