"""Answers the service's requests about one PDF, with PDFium.

The process sends an empty line once it has started. Then each request is a line of JSON, and so is each answer: a
`result` or a `refusal`, and whether the process `is_spent`. A rendered page's RGB bytes follow its line.
"""

import contextlib
import functools
import json
import logging
import math
import mmap
import socket
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from triptych_encoder.decoding.documents.pdfium import user_units

# PDFium keeps every object that it has parsed. A process that has grown by this much since its first page is spent.
_MOST_GROWTH_BYTES = 16 << 20
_WHITE = (255, 255, 255, 255)
_OPENING_FAULTS = {
    raw.FPDF_ERR_PASSWORD: "The PDF needs a password. Send a copy that opens without one.",
    raw.FPDF_ERR_SECURITY: "The PDF is encrypted for certain readers only. Send a copy that is not.",
}
_SAMPLE = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Count 1/Kids[3 0 R]>>endobj
3 0 obj<</Type/Page/MediaBox[0 0 9 9]/Contents 4 0 R/Resources<</Font<</F<</Type/Font/BaseFont/Helvetica>>>>>>>>endobj
4 0 obj<</Length 19>>stream
BT /F 9 Tf (a)Tj ET
endstream endobj
trailer<</Root 1 0 R>>"""


class _Refusal(Exception):
    """What is wrong with the file, for its sender."""


class _Reader:
    """One PDF. Each public method is a request."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def survey(self) -> tuple[int, bool]:
        """The number of pages, and whether any of them may have a UserUnit."""
        total_pages = len(self._document)
        if self._document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise _Refusal("The PDF is a dynamic XFA form, which has no pages of its own. Print it to a new PDF.")
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            # PDFium would make do with the objects that are left, and leave out the rest without a word.
            if data.rfind(b"endobj") > max(map(data.rfind, (b"startxref", b"trailer", b"%%EOF"))):
                raise _Refusal("The PDF is truncated.")
            return total_pages, user_units.may_occur(data)

    def measure(self, number: int, has_user_units: bool) -> tuple[float, float]:
        """A page's upright width and height in points. Loading the page parses its content, and decodes no image."""
        with self._load(number) as page:
            width, height = page.get_size()
        if not (0 < width < math.inf and 0 < height < math.inf):
            raise _Refusal(f"Page {number} of the PDF is damaged: it has no size.")
        unit = user_units.of_page(self._document, number - 1) if has_user_units else 1
        return width * unit, height * unit

    def render(self, number: int, width: int, height: int) -> memoryview:
        """The page, stretched to fill that size."""
        bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
        bitmap.fill_rect(_WHITE, 0, 0, width, height)
        with self._load(number) as page:
            arguments = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER)
            raw.FPDF_RenderPageBitmap(*arguments)
            if self._document.formenv:
                raw.FPDF_FFLDraw(self._document.formenv, *arguments)
        return memoryview(bitmap.buffer)

    @functools.cached_property
    def _document(self) -> pdfium.PdfDocument:
        if not (handle := raw.FPDF_LoadDocument(bytes(self._path), None)):
            raise _Refusal(_OPENING_FAULTS.get(raw.FPDF_GetLastError(), "The PDF is damaged or truncated."))
        if raw.FPDF_GetPageCount(handle) < 1:
            raise _Refusal("The PDF has no pages, or is damaged.")
        document = pdfium.PdfDocument(handle)
        document.init_forms()
        return document

    def _load(self, number: int) -> contextlib.AbstractContextManager[pdfium.PdfPage]:
        try:
            return contextlib.closing(self._document[number - 1])
        except pdfium.PdfiumError:
            raise _Refusal(f"Page {number} of the PDF is damaged or missing.") from None


def warm_up() -> None:
    """Renders some text, for which PDFium lists the system's fonts, so that no fork has to."""
    logging.getLogger("pypdfium2").setLevel(logging.ERROR)  # It warns of each XFA form.
    with pdfium.PdfDocument(_SAMPLE) as document:
        document[0].render()


def serve(connection: socket.socket, path: Path) -> None:
    """Answers requests until the connection closes."""
    reader = _Reader(path)
    first_bytes: dict[str, int] = {}  # What it held after the first request of each kind.
    connection.sendall(b"\n")
    for line in connection.makefile("rb"):
        method, *arguments = json.loads(line)
        answer, pixels = _answer(reader, method, arguments)
        held_bytes = _resident_bytes() - len(pixels)
        first_bytes.setdefault(method, held_bytes)
        answer["is_spent"] = held_bytes > first_bytes[method] + _MOST_GROWTH_BYTES
        connection.sendall(json.dumps(answer).encode() + b"\n")
        connection.sendall(pixels)
        del pixels


def _answer(reader: _Reader, method: str, arguments: list[Any]) -> tuple[dict[str, Any], memoryview | bytes]:
    try:
        result = getattr(reader, method)(*arguments)
    except _Refusal as refusal:
        return {"refusal": str(refusal)}, b""
    return ({"result": None}, result) if isinstance(result, memoryview) else ({"result": result}, b"")


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
