"""The division of a transcript into subtitles' cues, and of each cue into lines."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from triptych.v1 import llm_pb2 as pb
from triptych_gateway.openai.audio.pieces import LINE_CHARS, Piece, break_cost, pieces_of, width

_MAX_CUE_MS = 7000
_LONG_PAUSE_MS = 1000  # No cue spans one.
_MIN_CUE_MS = 200  # Where the next cue leaves room. A word may have no length at all.
_READABLE_MS = 1500  # A cue that is shown for less has a cost.
# Speech with no long pause is divided once so many pieces wait, but for its last cues, which more text may change.
_MAX_WAITING_PIECES = 256
_OPEN_CUES = 2


@dataclass(frozen=True)
class Cue:
    """One or two lines of text, and when they are shown."""

    start_ms: int
    end_ms: int
    lines: tuple[str, ...]


class CueBuilder:
    """Makes cues of a recording's segments as they come. The cues are in order, have a length and do not overlap."""

    def __init__(self, duration_s: float) -> None:
        self._duration_ms = int(duration_s * 1000)
        self._waiting: list[Piece] = []
        self._language = ""
        self._ends_in_space = False
        self._shown_until_ms = 0

    def add(self, segment: pb.Segment) -> list[Cue]:
        """The cues that no later segment can change."""
        cues = []
        for number, piece in enumerate(pieces_of(segment)):
            if number == 0 and self._ends_in_space:
                piece = replace(piece, follows_space=True)
            pause_ms = piece.start_ms - self._waiting[-1].end_ms if self._waiting else 0
            if pause_ms >= _LONG_PAUSE_MS or segment.language != self._language:
                cues += self._take(piece.start_ms)
            elif len(self._waiting) >= _MAX_WAITING_PIECES:
                cues += self._take(piece.start_ms, _OPEN_CUES)
            self._waiting.append(piece)
            self._language = segment.language
        self._ends_in_space = segment.text[-1:].isspace()
        return cues

    def finish(self) -> list[Cue]:
        return self._take(self._duration_ms)

    def _take(self, next_start_ms: int, num_open: int = 0) -> list[Cue]:
        """Divides the waiting pieces, and returns all their cues but the last `num_open`, whose pieces wait on."""
        pieces = self._waiting
        divisions = _Stretch(pieces).best_division()
        cues = []
        for bounds in divisions[: len(divisions) - num_open]:
            first, end = bounds[0], bounds[-1]
            room_until_ms = pieces[end].start_ms if end < len(pieces) else next_start_ms
            start_ms = max(pieces[first].start_ms, self._shown_until_ms)
            end_ms = max(pieces[end - 1].end_ms, min(start_ms + _MIN_CUE_MS, room_until_ms), start_ms + 1)
            self._shown_until_ms = min(end_ms, start_ms + _MAX_CUE_MS)
            lines = tuple(_line(pieces[start:stop]) for start, stop in itertools.pairwise(bounds))
            cues.append(Cue(start_ms, self._shown_until_ms, lines))
            self._waiting = pieces[end:]
        return cues


def _line(pieces: Sequence[Piece]) -> str:
    return "".join(" " * piece.follows_space + piece.text for piece in pieces).lstrip()


class _Stretch:
    """Pieces that may share cues. A cue's *bounds* are the indexes at which its lines start, and then its end."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        # Where each piece would end and start, in characters, if all were on one line.
        self._ends = list(itertools.accumulate(piece.follows_space + width(piece.text) for piece in pieces))
        self._starts = [end - width(piece.text) for piece, end in zip(pieces, self._ends, strict=True)]
        self._break_costs = [0, *itertools.starmap(break_cost, itertools.pairwise(pieces)), 0]  # Before each piece.

    def best_division(self) -> list[tuple[int, ...]]:
        """The bounds of the cues whose costs have the least sum, by dynamic programming."""
        best: list[tuple[float, tuple[int, ...]]] = [(0, ())]  # For each end: that sum, and the last cue's bounds.
        for end in range(1, len(self._pieces) + 1):
            choices = []
            for first in reversed(range(end)):
                is_too_long = first < end - 1 and self._length_ms(first, end) > _MAX_CUE_MS
                if is_too_long or not (layout := self._best_layout(first, end)):
                    break
                layout_cost, bounds = layout
                choices.append((best[first][0] + self._cue_cost(first, end) + layout_cost, bounds))
            best.append(min(choices))
        division = []
        end = len(self._pieces)
        while end:
            division.append(best[end][1])
            end = division[-1][0]
        return division[::-1]

    def _cue_cost(self, first: int, end: int) -> float:
        """That of its break, of a lone word and of a flash. The square makes neighbours alike in length."""
        flash = 4 * max(_READABLE_MS - self._length_ms(first, end), 0) / _READABLE_MS
        fullness = self._width(first, end) / (2 * LINE_CHARS)
        return self._break_costs[end] + 12 * (end - first == 1) + flash + 2 * fullness**2

    def _best_layout(self, first: int, end: int) -> tuple[float, tuple[int, ...]] | None:
        """The cost and the bounds of the best lines for one cue, or None if two lines cannot hold it."""
        if self._width(first, end) <= LINE_CHARS:
            return 0, (first, end)
        layouts = []
        for middle in range(first + 1, end):
            upper, lower = self._width(first, middle), self._width(middle, end)
            if upper > LINE_CHARS:
                break
            if lower <= LINE_CHARS:
                cost = max(self._break_costs[middle], 0) / 2 + 8 * ((upper - lower) / LINE_CHARS) ** 2
                layouts.append((cost, (first, middle, end)))
        return min(layouts, default=None)

    def _width(self, first: int, end: int) -> int:
        return self._ends[end - 1] - self._starts[first]

    def _length_ms(self, first: int, end: int) -> int:
        return self._pieces[end - 1].end_ms - self._pieces[first].start_ms
