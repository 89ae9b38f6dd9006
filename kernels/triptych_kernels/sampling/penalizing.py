"""The repetition, presence and frequency penalties, in a number of operations that does not depend on the rows."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych_kernels.sampling.rows import beside

PenaltyRows = NDArray[np.float64]
"""[sequences, 6]: the row of the logits, the first entry, the number of entries, and the three penalties."""


def penalize(logits: Tensor, entries: Tensor, rows: PenaltyRows) -> None:
    """In place. `entries` is int32 [entries, 2]: a token id, and how often it was sampled. A row has no id twice."""
    numbers, starts, lengths = rows[:, :3].T.astype(np.int64)
    if not (total := int(lengths.sum())):
        return
    integers = beside(logits, [lengths, starts - (lengths.cumsum() - lengths), numbers * logits.shape[1]])
    owners = torch.repeat_interleave(integers[0], output_size=total)  # From here on, all is for each entry.
    shift, row_start = integers[1:].index_select(1, owners)
    repetition, presence, frequency = beside(logits, rows[:, 3:], np.float32).index_select(0, owners).T
    token_ids, counts = entries.index_select(0, shift + torch.arange(total, device=logits.device)).T
    places = row_start + token_ids
    values = logits.take(places)
    values = torch.where(values > 0, values / repetition, values * repetition)
    if rows[:, 4:].any():
        values = torch.where(counts > 0, values - (presence + frequency * counts), values)
    logits.put_(places, values)
