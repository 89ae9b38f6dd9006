"""What the model runner must know of a sequence besides its tokens: their positions, and what they cross-attend to."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.int64]  # [3, tokens]: time, row and column


class CrossView(NamedTuple):
    """The embeddings that tokens cross-attend to, from the token `start` until the next view's."""

    start: int
    embeddings: range


@dataclass(frozen=True)
class Layout:
    """The layout of one sequence. The default is that of plain text.

    Cross-attention embeddings take the sequence's first `cross_len` indices, as if they were tokens, so that the engine
    schedules, caches and preempts them by the same rules. Token indices in this class count from the first real token.
    """

    cross_len: int = 0  # It fills whole blocks.
    cross_packing: int = 1  # How many of those embeddings share one slot of a block.
    views: Sequence[CrossView] = ()  # By their start. A token before the first does not cross-attend.
    prompt_positions: Positions | None = None  # If they differ from the token indices.

    @classmethod
    def for_cross_attention(
        cls, num_embeddings: int, block_size: int, packing: int, views: Sequence[CrossView]
    ) -> "Layout":
        return cls(num_embeddings + -num_embeddings % (block_size * packing), packing, views)

    @property
    def cross_slots(self) -> int:
        return self.cross_len // self.cross_packing

    @functools.cached_property
    def answer_shift(self) -> int:
        """A generated token's position, less its index. It goes on from the prompt's largest position."""
        known = self.prompt_positions
        return 0 if known is None else int(known[:, -1].max()) + 1 - known.shape[1]

    def views_within(self, tokens: range) -> Iterator[tuple[range, range]]:
        """Divides these tokens among their views, as pairs of tokens and the embeddings that they see."""
        views = self.views
        first = bisect.bisect_right(views, tokens.start, key=lambda view: view.start) - 1
        end = bisect.bisect_left(views, tokens.stop, key=lambda view: view.start)
        for number in range(max(0, first), end):
            stop = views[number + 1].start if number + 1 < end else tokens.stop
            yield range(max(tokens.start, views[number].start), stop), views[number].embeddings


def positions_of(chunks: Sequence[tuple[Layout, range]]) -> Positions:
    """Those of these tokens of each layout, end to end. A decode takes no call of numpy for each sequence."""
    shifted = [index + layout.answer_shift for layout, tokens in chunks for index in tokens]
    positions = np.array([shifted], np.int64).repeat(3, 0)
    row = 0
    for layout, tokens in chunks:
        if layout.prompt_positions is not None and tokens.start < layout.prompt_positions.shape[1]:
            known = layout.prompt_positions[:, tokens.start : tokens.stop]
            positions[:, row : row + known.shape[1]] = known
        row += len(tokens)
    return positions
