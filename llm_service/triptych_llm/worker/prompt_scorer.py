"""The log probabilities of a prompt's own tokens."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from triptych_common.errors import RequestError, overflow
from triptych_llm.worker.logprobs import LEAST_LOGPROB
from triptych_llm.worker.protocol import ScoredToken

ROWS_AT_ONCE = 32  # Of logits. Those of a whole step could take gigabytes.


def score_tokens(
    logits_of: Callable[[Tensor], Tensor], hidden: Tensor, token_ids: Sequence[int], num_top: int
) -> list[ScoredToken] | RequestError:
    """Scores each token by its row of `hidden`, which is the last hidden state of the token before it."""
    targets = torch.tensor(token_ids, device=hidden.device)[:, None]
    pieces = zip(hidden.split(ROWS_AT_ONCE), targets.split(ROWS_AT_ONCE), strict=True)
    columns = zip(*(_score_rows(logits_of(rows), own, num_top) for rows, own in pieces), strict=True)
    ranks, listed, logprobs = (torch.cat(column).cpu() for column in columns)
    if logprobs.isnan().any():
        return overflow("decoder", "logits")
    scores = zip(ranks.tolist(), listed.tolist(), logprobs.clamp(min=LEAST_LOGPROB).tolist(), strict=True)
    return [ScoredToken(rank, array("I", ids), array("f", values)) for rank, ids, values in scores]


def _score_rows(logits: Tensor, targets: Tensor, num_top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' ranks, [rows], and the ids and log probabilities of them and the likeliest, [rows, 1 + num_top]."""
    ranks = 1 + (logits > logits.gather(1, targets)).sum(1, dtype=torch.int32)
    listed = torch.cat([targets, logits.topk(num_top).indices], dim=1)
    return ranks, listed, logits.log_softmax(1).gather(1, listed)
