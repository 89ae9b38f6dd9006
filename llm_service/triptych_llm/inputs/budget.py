"""Shrinks media, largest first, until it fits."""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Cost(NamedTuple):
    """What a media item takes at one size."""

    encoder_tokens: int
    sequence_tokens: int  # In the decoder's sequence, markers included.


def fit(ladders: Sequence[Sequence[Cost]], max_encoder_tokens: float, max_sequence_tokens: int) -> list[int]:
    """Chooses a rung of each item's ladder of falling costs. The lowest rungs together must fit."""
    rungs = [0] * len(ladders)
    encoder_tokens, sequence_tokens = total(ladder[0] for ladder in ladders)
    largest = [(-ladder[0].encoder_tokens, item) for item, ladder in enumerate(ladders) if len(ladder) > 1]
    heapq.heapify(largest)
    while encoder_tokens > max_encoder_tokens or sequence_tokens > max_sequence_tokens:
        _, item = heapq.heappop(largest)
        rungs[item] += 1
        before, after = ladders[item][rungs[item] - 1 : rungs[item] + 1]
        encoder_tokens += after.encoder_tokens - before.encoder_tokens
        sequence_tokens += after.sequence_tokens - before.sequence_tokens
        if rungs[item] + 1 < len(ladders[item]):
            heapq.heappush(largest, (-after.encoder_tokens, item))
    return rungs


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip((0, 0), *costs, strict=True)))
