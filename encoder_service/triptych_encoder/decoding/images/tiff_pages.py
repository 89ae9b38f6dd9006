"""Finds the pages of a TIFF, and opens any of them at once.

A TIFF is a chain of *directories*, one for each picture. Pillow reaches one by reading all before it, and stops at any
whose samples it does not know.
"""

import io
import struct
from typing import NamedTuple

from PIL import TiffImagePlugin

_MAX_DIRECTORIES = 1 << 16  # As many as the PageNumber tag can count.

_NEW_SUBFILE_TYPE = 254
_SUBFILE_TYPE = 255
_REDUCED_OR_MASK = 0b101  # Of NewSubfileType.
_REDUCED = 2  # Of SubfileType.
_LEADING_ENTRIES = 4  # Entries are sorted by tag, and those two are the lowest.
_SHORT = 3


class Pages(NamedTuple):
    directories: list[int]  # The offset of each page's. Thumbnails and masks are no pages.
    fault: str  # Why the chain was not read to its end, as the end of a sentence. Empty if it was.


class _Layout(NamedTuple):
    """The structures of a classic TIFF or a BigTIFF, in the file's byte order."""

    order: str
    num_entries: struct.Struct
    entry: struct.Struct
    offset: struct.Struct  # The header's own stands as far into the file as it is long.


def is_tiff(data: bytes) -> bool:
    return data.startswith(tuple(TiffImagePlugin.PREFIXES))


def find_pages(data: bytes) -> Pages:
    """Follows the chain to its end, to a break or for _MAX_DIRECTORIES. A loop ends it, as in viewers."""
    layout = _layout(data)
    is_page: dict[int, bool] = {}
    try:
        (at,) = layout.offset.unpack_from(data, layout.offset.size)
        while at and at not in is_page and len(is_page) < _MAX_DIRECTORIES:
            is_page[at], at = _read_directory(data, at, layout)
        fault = f"has more than {_MAX_DIRECTORIES:,} pictures" if at and at not in is_page else ""
    except (struct.error, OverflowError):
        fault = f"is damaged or truncated after page {sum(is_page.values())}"
    return Pages([at for at in is_page if is_page[at]] or list(is_page)[:1], fault)


class FromDirectory(io.BytesIO):
    """A TIFF that reads as if its header pointed to that directory. The data is not copied."""

    def __init__(self, data: bytes, directory: int) -> None:
        super().__init__(data)
        offset = _layout(data).offset
        self._header = data[: offset.size] + offset.pack(directory)

    def read(self, size: int | None = -1, /) -> bytes:
        header = self._header[self.tell() :]
        content = super().read(size)
        return header[: len(content)] + content[len(header) :] if header else content


def _layout(data: bytes) -> _Layout:
    order = "<" if data.startswith(TiffImagePlugin.II) else ">"
    formats = ("Q", "HHQ8s", "Q") if 43 in data[2:4] else ("H", "HHI4s", "I")
    return _Layout(order, *(struct.Struct(order + each) for each in formats))


def _read_directory(data: bytes, at: int, layout: _Layout) -> tuple[bool, int]:
    """Whether it is a page, and the offset of the next."""
    (count,) = layout.num_entries.unpack_from(data, at)
    entries = at + layout.num_entries.size
    (following,) = layout.offset.unpack_from(data, entries + count * layout.entry.size)
    leading = data[entries : entries + min(count, _LEADING_ENTRIES) * layout.entry.size]
    tags = {
        tag: struct.unpack_from(layout.order + ("H" if kind == _SHORT else "I"), value)[0]
        for tag, kind, _, value in layout.entry.iter_unpack(leading)
    }
    is_page = not tags.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK and tags.get(_SUBFILE_TYPE) != _REDUCED
    return is_page, following
