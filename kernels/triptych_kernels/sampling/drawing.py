"""Draws a token from each row of logits, in transformers' order: temperature, top-k, top-p, min-p."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from triptych_kernels.sampling.rows import beside, put_rows, take_rows

FIRST_CANDIDATES = 256  # The nucleus is nearly always among these, which spares sorting the vocabulary.
_SORTED_AT_ONCE = 1 << 22  # Of further candidates, each of which takes some 40 bytes meanwhile.
_BLOCK_TOKENS = 512

DrawRows = NDArray[np.float64]
"""[rows, 5]: temperature, top-k, top-p, min-p, and the quantile above 0 that picks the token.

A temperature of zero takes the likeliest. A top-k is at least 1, and may be infinite.
"""


def choose(logits: Tensor, rows: DrawRows) -> Tensor:
    """Each row's token. It is within the vocabulary even if the logits are NaN."""
    drawn = rows[:, 0].nonzero()[0].tolist()
    if drawn and len(drawn) == len(logits):
        return _draw(logits, rows)
    # numpy's argmax is vectorized, and torch's on a CPU is not.
    token_ids = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    if drawn:
        put_rows(token_ids, drawn, _draw(take_rows(logits, drawn), rows[drawn]))
    return token_ids


def _draw(logits: Tensor, rows: DrawRows) -> Tensor:
    draw = draw_in_order if logits.is_cpu else draw_by_blocks
    return draw(weights(logits, rows), beside(logits, rows[:, 4:], np.float64))[:, 0]


def draw_in_order(weights: Tensor, quantiles: Tensor) -> Tensor:
    """The first token at which a row's running sum reaches its quantile, which is above 0. Both are [rows, 1]."""
    sums = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(sums, quantiles * sums[:, -1:]).clamp_(max=weights.shape[1] - 1)


def draw_by_blocks(weights: Tensor, quantiles: Tensor) -> Tensor:
    """The same, by drawing a block and then a token of it. A card is slow at the running sum of a long row."""
    vocab_size = weights.shape[1]
    blocks = functional.pad(weights, (0, -vocab_size % _BLOCK_TOKENS)).unflatten(1, (-1, _BLOCK_TOKENS))
    totals = blocks.sum(2).double()
    sums = totals.cumsum(1)
    points = quantiles * sums[:, -1:]
    block = torch.searchsorted(sums, points).clamp_(max=sums.shape[1] - 1)
    beyond = (sums.gather(1, block) - points) / totals.gather(1, block)  # The part of the block after the point.
    own = blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK_TOKENS))[:, 0]
    within = draw_in_order(own, (1 - beyond).clamp_(min=1e-30))
    return within.add_(block, alpha=_BLOCK_TOKENS).clamp_(max=vocab_size - 1)


def weights(logits: Tensor, rows: DrawRows) -> Tensor:
    """Probabilities up to a factor: 1 for each sequence's likeliest token, and 0 for those filtered out."""
    temperatures, floors = beside(logits, rows.T[[0, 3]], np.float32)[..., None]
    result = (logits - logits.amax(1, keepdim=True)).div_(temperatures).exp_()
    top_k = rows[:, 1:2].clip(max=logits.shape[1])
    top_p = rows[:, 2:3]
    if cut := np.flatnonzero((top_k < logits.shape[1]) | (top_p < 1)).tolist():
        limits = beside(logits, top_k[cut]), beside(logits, top_p[cut], np.float64)
        least = _least_among(take_rows(result, cut), *limits, FIRST_CANDIDATES, int(top_k[cut].max()))
        put_rows(floors, cut, torch.maximum(take_rows(floors, cut), least))
    return result.masked_fill_(result < floors, 0)


def _least_among(weights: Tensor, top_k: Tensor, top_p: Tensor, candidates: int, most_kept: int) -> Tensor:
    """Sorts only so many candidates. If a row may keep more, it waits for the device to learn which rows do."""
    candidates = min(candidates, most_kept)
    best = weights.topk(candidates).values
    sums = best.cumsum(1, dtype=torch.float64)
    mass = sums.gather(1, top_k.clamp(max=candidates) - 1)
    if candidates == most_kept:
        return best.gather(1, torch.minimum(torch.searchsorted(sums, top_p * mass), top_k - 1))

    is_limited = top_k <= candidates
    mass = torch.where(is_limited, mass, weights.sum(1, keepdim=True, dtype=torch.float64))
    last = torch.minimum(torch.searchsorted(sums, top_p * mass), top_k - 1)
    least = best.gather(1, last.clamp(max=candidates - 1))
    is_settled = is_limited | ((top_k == weights.shape[1]) & (last < candidates))
    more = min(16 * candidates, most_kept)
    if len(unsettled := (~is_settled[:, 0]).nonzero()[:, 0]):
        for rows in unsettled.split(max(1, _SORTED_AT_ONCE // more)):
            least[rows] = _least_among(weights[rows], top_k[rows], top_p[rows], more, most_kept)
    return least
