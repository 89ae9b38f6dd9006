"""Draws a token from each row of logits, in transformers' order: temperature, top-k, top-p, min-p."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from triptych_kernels.nucleus import LeastKept
from triptych_llm.request import SamplingParams
from triptych_llm.worker.rows import beside, put_rows, take_rows

_GREEDY_BELOW = 1e-5
_BLOCK_TOKENS = 512

Settings = NDArray[np.float64]
"""[5, rows]: temperature, min-p, top-k, top-p, and the random quantile that draws the token."""


def packed_settings(params: SamplingParams) -> bytes:
    """A sequence's part of `Settings`, made once. Greedy is a temperature of zero, and no top-k is infinity."""
    temperature = min(params.temperature, 1e30) if params.temperature >= _GREEDY_BELOW else 0
    return array(
        "d", (temperature, params.min_p, params.top_k if params.top_k > 0 else math.inf, params.top_p)
    ).tobytes()


def settings_of(packed: Sequence[bytes], quantiles: Sequence[float]) -> Settings:
    settings = np.empty((5, len(packed)))
    settings[:4] = np.frombuffer(b"".join(packed)).reshape(-1, 4).T
    settings[4] = quantiles
    return settings


def choose(logits: Tensor, settings: Settings, least_kept: LeastKept) -> Tensor:
    """For each row, the likeliest token where the temperature is zero, and otherwise a draw."""
    drawn = settings[0].nonzero()[0].tolist()
    if drawn and len(drawn) == len(logits):
        return _draw(logits, settings, least_kept)
    # numpy's argmax is vectorized, and torch's on a CPU is not.
    token_ids = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    if drawn:
        put_rows(token_ids, drawn, _draw(take_rows(logits, drawn), settings[:, drawn], least_kept))
    return token_ids


def _draw(logits: Tensor, settings: Settings, least_kept: LeastKept) -> Tensor:
    draw = draw_in_order if logits.is_cpu else draw_by_blocks
    return draw(*weights(logits, settings, least_kept))[:, 0]


def draw_in_order(weights: Tensor, quantiles: Tensor) -> Tensor:
    """The first token at which a row's running sum reaches its quantile, which is above 0. Both are [rows, 1]."""
    sums = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(sums, quantiles * sums[:, -1:]).clamp_(max=weights.shape[1] - 1)


def draw_by_blocks(weights: Tensor, quantiles: Tensor) -> Tensor:
    """The same, by drawing a block and then a token of it. A card is slow at the running sum of a long row."""
    vocab_size = weights.shape[1]
    if vocab_size % _BLOCK_TOKENS:
        weights = functional.pad(weights, (0, -vocab_size % _BLOCK_TOKENS))
    blocks = weights.unflatten(1, (-1, _BLOCK_TOKENS))
    totals = blocks.sum(2).double()
    sums = totals.cumsum(1)
    points = quantiles * sums[:, -1:]
    block = torch.searchsorted(sums, points).clamp_(max=sums.shape[1] - 1)
    beyond = (sums.gather(1, block) - points) / totals.gather(1, block)  # The part of the block after the point.
    own = blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK_TOKENS))[:, 0]
    within = draw_in_order(own, (1 - beyond).clamp_(min=1e-30))
    return within.add_(block, alpha=_BLOCK_TOKENS).clamp_(max=vocab_size - 1)


def weights(logits: Tensor, settings: Settings, least_kept: LeastKept) -> tuple[Tensor, Tensor]:
    """Probabilities up to a factor: 1 for each row's likeliest token, and 0 for those filtered out.

    The rows' quantiles come with them, since all settings go to the device at once.
    """
    vocab_size = logits.shape[1]
    settings = settings.copy()
    _, min_ps, top_ks, top_ps, _ = settings
    np.minimum(top_ks, vocab_size, out=top_ks)
    temperature, min_p, top_k, top_p, quantiles = beside(logits, settings[..., None], np.float64)
    result = (logits - logits.amax(1, keepdim=True)).div_(temperature.float()).exp_()
    if cut := np.flatnonzero((top_ks < vocab_size) | (top_ps < 1)).tolist():
        own = take_rows(result, cut)
        least = least_kept(own, take_rows(top_k, cut).long(), take_rows(top_p, cut), int(top_ks[cut].max()))
        put_rows(result, cut, own.masked_fill_(own < least, 0))
    if min_ps.any():
        result.masked_fill_(result < min_p.float(), 0)
    return result, quantiles
