"""A page's /UserUnit: how many points one unit of its coordinates is. PDFium neither applies it nor gives it out."""

import contextlib
import io
import mmap
import re
import zlib
from collections.abc import Iterator

import pypdfium2 as pdfium  # type: ignore[import-untyped]

_USER_UNIT = re.compile(rb"/UserUnit\s+(\d{1,9}\.?\d*|\.\d+)(?![\d.]|\s+\d+\s+R)")
_OBJECT_STREAM = re.compile(rb"/ObjStm.{0,512}?stream\r?\n", re.DOTALL)
_MAX_STREAM_BYTES = 16 << 20


def may_occur(data: mmap.mmap) -> bool:
    """Whether the file states a unit other than 1, in the open or in an object stream that is not encrypted."""
    return any(float(unit) != 1 for text in _texts(data) for unit in _USER_UNIT.findall(text))


def of_page(document: pdfium.PdfDocument, index: int) -> float:
    """Reads it from a copy of that page alone, whose dictionary PDFium saves as plain text."""
    saved = io.BytesIO()
    with pdfium.PdfDocument.new() as copy, contextlib.suppress(pdfium.PdfiumError):
        copy.import_pages(document, [index])
        copy.save(saved)
    found = _USER_UNIT.search(saved.getvalue())
    return (float(found[1]) if found else 0) or 1


def _texts(data: mmap.mmap) -> Iterator[mmap.mmap | bytes]:
    yield data
    for start in _OBJECT_STREAM.finditer(data):
        packed = data[start.end() : data.find(b"endstream", start.end())]
        with contextlib.suppress(zlib.error):
            yield zlib.decompressobj().decompress(packed, _MAX_STREAM_BYTES)
