"""Picks rows and elements of a step's logits by lists on the host, without waiting for a card."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor

from triptych_kernels.transfers import upload_array


def beside(logits: Tensor, values: Any, dtype: DTypeLike = np.int64) -> Tensor:
    """An array or nested lists, as a tensor on the device of `logits`."""
    return upload_array(np.asarray(values, dtype), logits.device)


def take_rows(logits: Tensor, rows: Sequence[int]) -> Tensor:
    """Those rows, which ascend. Neighbours need no copy."""
    if len(rows) == len(logits):
        return logits
    if rows[-1] - rows[0] < len(rows):
        return logits[rows[0] : rows[-1] + 1]
    return logits.index_select(0, beside(logits, rows))


def put_rows(logits: Tensor, rows: Sequence[int], values: Tensor) -> None:
    """The reverse of `take_rows`. Putting back a view that it gave costs nothing."""
    if values is logits:
        return
    if rows[-1] - rows[0] < len(rows):
        logits[rows[0] : rows[-1] + 1] = values
    else:
        logits.index_copy_(0, beside(logits, rows), values)
