"""Shrinks media, largest first, until it fits."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Cost(NamedTuple):
    rows: int
    tokens: int  # Rows and markers.


def fit(ladders: Sequence[Sequence[Cost]], max_rows: float, max_tokens: int) -> list[int]:
    """A rung of each item's ladder of falling costs. The lowest rungs together must fit."""
    rungs = [0] * len(ladders)
    rows, tokens = sum(ladder[0].rows for ladder in ladders), sum(ladder[0].tokens for ladder in ladders)
    largest = [(-ladder[0].rows, item) for item, ladder in enumerate(ladders) if len(ladder) > 1]
    heapq.heapify(largest)
    while rows > max_rows or tokens > max_tokens:
        _, item = heapq.heappop(largest)
        rungs[item] += 1
        before, after = ladders[item][rungs[item] - 1 : rungs[item] + 1]
        rows, tokens = rows - before.rows + after.rows, tokens - before.tokens + after.tokens
        if rungs[item] + 1 < len(ladders[item]):
            heapq.heappush(largest, (-after.rows, item))
    return rungs
