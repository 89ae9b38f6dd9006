"""Where a prompt's tokens and rows stand, beyond their order."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triptych_common.models.families import Grid

Positions = NDArray[np.int64]  # [3, tokens]: time, row and column


class View(NamedTuple):
    """The rows that tokens cross-attend to, from the token `start` until the next view's."""

    start: int
    rows: range
    follows_media: bool = True


@dataclass(frozen=True)
class Layout:
    """Cross-attention rows lead the engine's sequence, so that it schedules, caches and preempts them like tokens.

    Token indices here count from the first real token.
    """

    cross_len: int = 0  # The places before that token, which fill whole blocks.
    views: Sequence[View] = ()
    prompt_positions: Positions | None = None  # If they differ from the indices.

    def positions(self, start: int, end: int) -> Positions:
        if (known := self.prompt_positions) is None:
            return np.arange(start, end)[None].repeat(3, 0)
        length = known.shape[1]
        later = np.arange(max(start, length), end) + (known[:, -1].max() + 1 - length)
        return np.concatenate([known[:, start:end], later[None].repeat(3, 0)], axis=1)

    def views_within(self, start: int, end: int) -> Iterator[tuple[range, View]]:
        for view, following in itertools.zip_longest(self.views, self.views[1:]):
            if tokens := range(max(start, view.start), min(end, following.start) if following else end):
                yield tokens, view


def spatial_positions(length: int, grids: Sequence[tuple[int, Grid]]) -> Positions:
    """Each grid comes with its first token's index. Text after it resumes past its largest position."""
    positions, done, position = np.empty((3, length), np.int64), 0, 0
    for start, grid in grids:
        positions[:, done:start] = np.arange(position, position := position + start - done)
        cells = np.stack(np.meshgrid(grid.times, range(grid.height), range(grid.width), indexing="ij")).reshape(3, -1)
        done = start + cells.shape[1]
        positions[:, start:done] = position + cells
        position += int(cells.max()) + 1
    positions[:, done:] = np.arange(position, position + length - done)
    return positions


def cross_places(rows: Sequence[int], stored_rows: Sequence[int]) -> list[list[int]]:
    """All items' real rows come first and then their padding, so that whatever a token sees is one range."""
    counts = [*rows, *(stored - real for real, stored in zip(rows, stored_rows, strict=True))]
    runs = [range(*bounds) for bounds in itertools.pairwise(itertools.accumulate(counts, initial=0))]
    return [[*real, *padding] for real, padding in zip(runs[: len(rows)], runs[len(rows) :], strict=True)]


def latest_item_views(item_tokens: Sequence[int], rows: Sequence[int], stored_rows: int) -> list[View]:
    """A token sees the latest item, and those directly before that. Text before the first sees every stored row."""
    views, first, end = [View(0, range(stored_rows), follows_media=False)], 0, 0
    for token, count in zip(item_tokens, rows, strict=True):
        first, end = first if token == views[-1].start + 1 else end, end + count
        views.append(View(token, range(first, end)))
    return views
