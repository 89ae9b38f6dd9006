"""Token masks: a bit for each token, the lowest of a byte first, which is set if the token is allowed."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels.sampling.rows import beside

Masks = NDArray[np.uint8]
"""[rows, bytes], or one such row."""


def rule_out(logits: Tensor, masks: Masks) -> None:
    """Sets to -inf what the masks do not allow. A card gets the bytes, and unpacks them."""
    vocab_size = logits.shape[1]
    if logits.is_cpu:
        bits = torch.from_numpy(np.unpackbits(~masks, axis=1, count=vocab_size, bitorder="little"))
    else:
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = (beside(logits, ~masks, np.uint8)[..., None] >> shifts).bitwise_and_(1).flatten(1)[:, :vocab_size]
    logits.masked_fill_(bits.view(torch.bool), -torch.inf)


def allow(mask: Masks, token_ids: Sequence[int]) -> None:
    np.bitwise_or.at(mask, *bits_of(token_ids))


def forbid(mask: Masks, token_ids: Sequence[int]) -> None:
    offsets, bits = bits_of(token_ids)
    np.bitwise_and.at(mask, offsets, ~bits)


def bits_of(token_ids: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Each token's byte of a mask, and its bit of that."""
    offsets, shifts = np.divmod(np.array(token_ids, np.int64), 8)
    return offsets, (1 << shifts).astype(np.uint8)
