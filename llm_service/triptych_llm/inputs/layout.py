"""Works out a prompt's Layout: three-axis positions, and what each token cross-attends to."""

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


def latest_item_views(placeholders: Sequence[int], embeddings: Sequence[range]) -> list[CrossView]:
    """Views in which a token sees the latest item, and those directly before that.

    For each item, `placeholders` has the index of its token and `embeddings` the indices of its embeddings.
    """
    views: list[CrossView] = []
    for index, own in zip(placeholders, embeddings, strict=True):
        is_adjacent = views and index == views[-1].start + 1
        views.append(CrossView(index, range(views[-1].embeddings.start if is_adjacent else own.start, own.stop)))
    return views
