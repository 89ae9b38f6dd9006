"""A caller's choice of a document's pages, such as "1-3,7"."""

import re
from collections import Counter
from typing import NamedTuple

from triptych_common.errors import InvalidMedia, InvalidRequest, quoted

PARAM = "open.pages"

_SPAN = re.compile(r"([0-9]{1,12})\s*(?:([-\u2013])\s*([0-9]{1,12})?)?")


class _Span(NamedTuple):
    first: int
    last: int | None  # None is the file's last page.


class Selection:
    """Pages by their numbers, from 1, in the caller's order. Empty text chooses all, and "7-" those from 7 on.

    Raises InvalidRequest for what is wrong whatever the file.
    """

    def __init__(self, text: str, max_pages: int) -> None:
        self._max_pages = max_pages
        if text.count(",") >= max_pages:
            raise InvalidMedia(f"`pages` names more than {max_pages:,} pages (--max-document-pages).")
        self._spans = [_parse_span(part.strip()) for part in (text.strip() or "1-").split(",")]

    def numbers(self, total_pages: int) -> list[int]:
        """The chosen pages of a file with that many. Raises InvalidRequest, or InvalidMedia if they are too many."""
        if (highest := max(span.last or span.first for span in self._spans)) > total_pages:
            raise InvalidRequest(f"`pages` names page {highest}, but the document ends at page {total_pages}.", PARAM)
        ranges = [range(span.first, (span.last or total_pages) + 1) for span in self._spans]
        if (count := sum(map(len, ranges))) > self._max_pages:
            raise InvalidMedia(
                f"{count:,} pages of the document are asked for, and the limit is {self._max_pages:,} "
                "(--max-document-pages). Choose fewer with `pages`."
            )
        times = Counter(number for each in ranges for number in each)
        if repeated := [number for number in times if times[number] > 1]:
            raise InvalidRequest(f"`pages` names page {repeated[0]} more than once.", PARAM)
        return list(times)


def _parse_span(text: str) -> _Span:
    if not (match := _SPAN.fullmatch(text)):
        raise InvalidRequest(f'`pages` takes numbers and ranges, such as "1-3,7", and not {quoted(text)}.', PARAM)
    first, dash, last = match.groups()
    span = _Span(int(first), int(last) if last else None if dash else int(first))
    if not span.first:
        raise InvalidRequest("`pages` counts from 1, so there is no page 0.", PARAM)
    if span.last is not None and span.last < span.first:
        raise InvalidRequest(f"The range {quoted(text)} of `pages` runs backwards.", PARAM)
    return span
