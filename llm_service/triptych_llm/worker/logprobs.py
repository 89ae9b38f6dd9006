"""The log probabilities of a step's sampled tokens, and of the likeliest others."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych_kernels.sampling.rows import take_rows
from triptych_llm.worker.protocol import Logprob

LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class StepLogprobs:
    """Made from the logits before anything changes those.

    Rows that list as many tokens go together, so that the order of equal ones does not depend on the batch.
    """

    def __init__(self, logits: Tensor, num_top_by_row: Mapping[int, int]) -> None:
        self._rows: dict[int, list[int]] = defaultdict(list)
        for row, num_top in num_top_by_row.items():
            self._rows[num_top].append(row)
        self._logprobs = [
            take_rows(logits, rows).log_softmax(1).clamp_(min=LEAST_LOGPROB) for rows in self._rows.values()
        ]

    @property
    def rows(self) -> list[list[int]]:
        """Of each group."""
        return list(self._rows.values())

    def listed(self, token_ids: Tensor) -> Iterator[Tensor]:
        """What the host needs, given the token of each row of the logits."""
        for (num_top, rows), logprobs in zip(self._rows.items(), self._logprobs, strict=True):
            listed = torch.cat([take_rows(token_ids, rows)[:, None], logprobs.topk(num_top).indices], dim=1)
            yield listed
            yield logprobs.gather(1, listed)


def logprobs_by_row(rows: Sequence[Sequence[int]], listed: Sequence[Any]) -> dict[int, Sequence[Logprob]]:
    """From a StepLogprobs' `rows`, and the values of what it has `listed`."""
    return {
        row: list(map(Logprob, token_ids, logprobs))
        for group in zip(rows, listed[::2], listed[1::2], strict=True)
        for row, token_ids, logprobs in zip(*group, strict=True)
    }
