"""Shrinks media, largest first, until it fits."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Cost(NamedTuple):
    """What a media item takes at one size."""

    encoder_tokens: int
    sequence_tokens: int  # In the decoder's sequence, markers included.


def fit(ladders: Sequence[Sequence[Cost]], max_encoder_tokens: float, max_sequence_tokens: int) -> list[int]:
    """Chooses a rung of each item's ladder of falling costs. The lowest rungs together must fit.

    Items with equal ladders step down together, so that no page is read better than the next.
    """
    keys = [tuple(ladder) for ladder in ladders]
    counts = Counter(keys)
    rungs = dict.fromkeys(counts, 0)
    encoder_tokens, sequence_tokens = total(ladder[0] for ladder in ladders)
    largest = [(-ladder[0].encoder_tokens, order, ladder) for order, ladder in enumerate(counts) if len(ladder) > 1]
    heapq.heapify(largest)
    while encoder_tokens > max_encoder_tokens or sequence_tokens > max_sequence_tokens:
        _, order, ladder = heapq.heappop(largest)
        rung = rungs[ladder] = rungs[ladder] + 1
        before, after = ladder[rung - 1 : rung + 1]
        encoder_tokens += counts[ladder] * (after.encoder_tokens - before.encoder_tokens)
        sequence_tokens += counts[ladder] * (after.sequence_tokens - before.sequence_tokens)
        if rung + 1 < len(ladder):
            heapq.heappush(largest, (-after.encoder_tokens, order, ladder))
    return [rungs[key] for key in keys]


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip((0, 0), *costs, strict=True)))
