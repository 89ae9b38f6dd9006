"""Finds the gaps in a stream from its time stamps, and tells them from a clock that only jitters or jumps."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

Piece = TypeVar("Piece")

SHORTEST_GAP_S = 0.1
_LOOKAHEAD = 32  # Pieces. A step of the clock counts only if this many keep to it.
_RESTART_S = 1.0  # A clock that falls this far behind has started again.


def with_gaps(
    pieces: Iterable[tuple[Piece, float | None, float]], longest_gap_s: float
) -> Iterator[tuple[float, Piece]]:
    """Yields every piece after the seconds of gap before it, given each with its time stamp and length in seconds.

    Time starts at the first piece, whatever its stamp. A step beyond `longest_gap_s` is a jump, and no gap.
    """
    offset_s = None  # Of the clock from the sum of the lengths, when there is no gap.
    for ahead in _windows(_with_offsets(pieces)):
        piece, own_s = ahead[0]
        gap_s = 0.0
        if offset_s is None:
            offset_s = own_s
        elif own_s is not None and not -_RESTART_S < own_s - offset_s < SHORTEST_GAP_S:
            steps_s = [each_s - offset_s for _, each_s in ahead if each_s is not None]
            if (least_s := min(steps_s)) >= SHORTEST_GAP_S:
                gap_s = least_s if least_s <= longest_gap_s else 0.0
                offset_s += least_s
            elif max(steps_s) <= -_RESTART_S:
                offset_s += max(steps_s)
        yield gap_s, piece


def _with_offsets(pieces: Iterable[tuple[Piece, float | None, float]]) -> Iterator[tuple[Piece, float | None]]:
    """Each piece, and how much later it is stamped than the lengths before it add up to."""
    played_s = 0.0
    for piece, stamp_s, length_s in pieces:
        yield piece, None if stamp_s is None else stamp_s - played_s
        played_s += length_s


def _windows(items: Iterator[Piece]) -> Iterator[collections.deque[Piece]]:
    """Each item with those that follow it. The one queue is reused."""
    window = collections.deque(itertools.islice(items, _LOOKAHEAD))
    while window:
        yield window
        window.popleft()
        window.extend(itertools.islice(items, 1))
