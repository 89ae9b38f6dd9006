"""Which of a prompt's media rows have been asked for, and which have come."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class MediaSlots:
    """One media item's place in a prompt."""

    key: bytes  # Equal only for items with equal rows.
    places: Sequence[int]  # The token index of each row, ascending. Markers may lie between them.

    def rows_within(self, start: int, end: int) -> range:
        return range(bisect.bisect_left(self.places, start), bisect.bisect_left(self.places, end))


class RowRange(NamedTuple):
    item: int
    start: int
    end: int


class RowLedger:
    def __init__(self, items: Sequence[MediaSlots], prompt_len: int) -> None:
        self.items = items
        self._media = bytearray(prompt_len if items else 0)  # 1 at each token that is a media row
        for item in items:
            for place in item.places:
                self._media[place] = 1
        self.forget()

    def forget(self) -> None:
        """The rows have been dropped, so a recompute must ask again."""
        self._unasked, self._absent = self._media.copy(), self._media.copy()
        self.awaited = 0

    def first_absent(self, start: int) -> int | None:
        place = self._absent.find(1, start)
        return None if place < 0 else place

    def ask(self, start: int) -> list[RowRange]:
        """The rows from token `start` on that nobody has asked for yet. They now count as awaited."""
        ranges = []
        for number, item in enumerate(self.items):
            # Every ask runs to the item's end, so what is left is one run.
            rows = [row for row in item.rows_within(start, len(self._media)) if self._unasked[item.places[row]]]
            for row in rows:
                self._unasked[item.places[row]] = 0
            if rows:
                self.awaited += len(rows)
                ranges.append(RowRange(number, rows[0], rows[-1] + 1))
        return ranges

    def arrive(self, rows: RowRange) -> None:
        for place in self.items[rows.item].places[rows.start : rows.end]:
            self._absent[place] = 0
        self.awaited -= rows.end - rows.start

    def hold(self, places: Iterable[int]) -> None:
        """These rows are there unasked. They must run to the end of their items."""
        for place in places:
            self._unasked[place] = self._absent[place] = 0
