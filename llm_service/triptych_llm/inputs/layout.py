"""Works out a prompt's Layout: three-axis positions, and what each token cross-attends to."""

import itertools
from collections.abc import Sequence

import numpy as np

from triptych_common.models.families import Grid
from triptych_llm.worker.layout import CrossView, Positions


def spatial_positions(length: int, grids: Sequence[tuple[int, Grid]]) -> Positions:
    """The positions of a prompt with grids, each given with its first token's index.

    Text after a grid resumes past the grid's largest position.
    """
    positions = np.empty((3, length), np.int64)
    done = 0  # Tokens.
    position = 0
    for start, grid in grids:
        positions[:, done:start] = np.arange(position, position := position + start - done)
        cells = np.stack(np.meshgrid(grid.times, range(grid.height), range(grid.width), indexing="ij")).reshape(3, -1)
        done = start + cells.shape[1]
        positions[:, start:done] = position + cells
        position += int(cells.max()) + 1
    positions[:, done:] = np.arange(position, position + length - done)
    return positions


def cross_token_indices(num_real: Sequence[int], num_stored: Sequence[int]) -> list[list[int]]:
    """Where each item's cross-attention embeddings stand in the sequence.

    All items' real embeddings come first and then their padding, so that whatever a token sees is one range.
    """
    counts = [*num_real, *(stored - real for real, stored in zip(num_real, num_stored, strict=True))]
    runs = [range(*bounds) for bounds in itertools.pairwise(itertools.accumulate(counts, initial=0))]
    return [[*real, *padding] for real, padding in zip(runs[: len(num_real)], runs[len(num_real) :], strict=True)]


def latest_item_views(placeholders: Sequence[int], num_real: Sequence[int], total_stored: int) -> list[CrossView]:
    """Views in which a token sees the latest item, and those directly before that. Text before the first sees all.

    `placeholders` has the index of each item's token.
    """
    views = [CrossView(0, range(total_stored), follows_media=False)]
    first = end = 0
    for index, count in zip(placeholders, num_real, strict=True):
        if index != views[-1].start + 1:
            first = end
        end += count
        views.append(CrossView(index, range(first, end)))
    return views
