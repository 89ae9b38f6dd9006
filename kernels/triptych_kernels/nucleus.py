"""Where top-k and top-p cut a row of sampling weights, found without sorting the vocabulary.

Weights are float32 [rows, vocabulary], from 0 to 1. `top_k` (int64) and `top_p` (float64) are [rows, 1].
"""

from collections.abc import Callable

import torch
from torch import Tensor

_FIRST_CANDIDATES = 256  # The nucleus is nearly always among these.
_SORTED_AT_ONCE = 1 << 22  # Of further candidates, each of which takes some 40 bytes meanwhile.

LeastKept = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor, most_kept: int) -> Tensor:
    """The smallest weight that top-k and then top-p keep, [rows, 1]. `most_kept` is the largest `top_k`.

    If a row may keep more than the first candidates, it waits for the device to learn which rows do.
    """
    return _by_sorting(weights, top_k, top_p, most_kept, _FIRST_CANDIDATES)


def among_likeliest(
    weights: Tensor, top_k: Tensor, top_p: Tensor, most_kept: int, candidates: int = _FIRST_CANDIDATES
) -> tuple[Tensor, Tensor | None]:
    """As `least_kept`, from only so many candidates, and for which rows that is right. None means for all."""
    candidates = min(candidates, most_kept)
    best = weights.topk(candidates).values
    sums = best.cumsum(1, dtype=torch.float64)
    mass = sums.gather(1, top_k.clamp(max=candidates) - 1)
    if candidates == most_kept:
        return best.gather(1, torch.minimum(torch.searchsorted(sums, top_p * mass), top_k - 1)), None

    is_limited = top_k <= candidates
    mass = torch.where(is_limited, mass, weights.sum(1, keepdim=True, dtype=torch.float64))
    last = torch.minimum(torch.searchsorted(sums, top_p * mass), top_k - 1)
    is_settled = is_limited | ((top_k == weights.shape[1]) & (last < candidates))
    return best.gather(1, last.clamp(max=candidates - 1)), is_settled


def _by_sorting(weights: Tensor, top_k: Tensor, top_p: Tensor, most_kept: int, candidates: int) -> Tensor:
    least, is_settled = among_likeliest(weights, top_k, top_p, most_kept, candidates)
    more = min(16 * candidates, most_kept)
    if is_settled is not None and len(unsettled := (~is_settled[:, 0]).nonzero()[:, 0]):
        for rows in unsettled.split(max(1, _SORTED_AT_ONCE // more)):
            least[rows] = _by_sorting(weights[rows], top_k[rows], top_p[rows], most_kept, more)
    return least
