"""Draws a token from each row of logits, in transformers' order: temperature, top-k, top-p, min-p."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels import nucleus
from triptych_llm.request import SamplingParams
from triptych_llm.worker.rows import beside, put_rows, take_rows

_GREEDY_BELOW = 1e-5
_BLOCK_TOKENS = 512


def choose(
    logits: Tensor, params: Sequence[SamplingParams], quantiles: Sequence[float], least_kept: nucleus.LeastKept
) -> Tensor:
    """For each row, the likeliest token where the temperature is zero, and otherwise a draw."""
    # numpy's argmax is vectorized, and torch's on a CPU is not.
    token_ids = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    if drawn := [row for row, each in enumerate(params) if each.temperature >= _GREEDY_BELOW]:
        kept = weights(take_rows(logits, drawn), [params[row] for row in drawn], least_kept)
        own_quantiles = beside(logits, [quantiles[row] for row in drawn], np.float64)[:, None]
        draw = draw_in_order if logits.is_cpu else draw_by_blocks
        put_rows(token_ids, drawn, draw(kept, own_quantiles)[:, 0])
    return token_ids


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


def weights(logits: Tensor, params: Sequence[SamplingParams], least_kept: nucleus.LeastKept) -> Tensor:
    """Probabilities up to a factor: 1 for each sequence's likeliest token, and 0 for those filtered out."""
    settings = [[min(each.temperature, 1e30) for each in params], [each.min_p for each in params]]
    temperatures, floors = beside(logits, settings, np.float32)[..., None]
    result = (logits - logits.amax(1, keepdim=True)).div_(temperatures).exp_()
    if cut := [row for row, each in enumerate(params) if each.top_k > 0 or each.top_p < 1]:
        least = least_kept(take_rows(result, cut), *_cuts(result, [params[row] for row in cut]))
        put_rows(floors, cut, torch.maximum(take_rows(floors, cut), least))
    return result.masked_fill_(result < floors, 0)


def _cuts(weights: Tensor, params: Sequence[SamplingParams]) -> tuple[Tensor, Tensor, int]:
    """Each row's top-k and top-p, and the largest top-k."""
    vocab_size = weights.shape[1]
    limits = [each.top_k if 0 < each.top_k < vocab_size else vocab_size for each in params]
    top_p = beside(weights, [each.top_p for each in params], np.float64)
    return beside(weights, limits)[:, None], top_p[:, None], max(limits)
