"""Opens a PNG whatever its metadata. Pillow refuses one with over 1 MiB in a chunk of text, or with a bad checksum."""

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from PIL import Image
from PIL.ImageFile import ImageFile

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = ("XML:com.adobe.xmp", "Raw profile type exif", "exif")  # Where Pillow looks for one.
_MAX_TEXT_BYTES = 1 << 20  # The orientation comes early, and an editor's history after it.
_MAX_PROFILE_BYTES = 16 << 20


def open_png(data: bytes) -> ImageFile:
    """Opens the file. Its `info` has only the metadata that changes how it looks, with sBIT as "significant_bits"."""
    info: dict[str, Any] = {}
    pieces = []  # What lies between the chunks of metadata.
    kept_from = 0
    view = memoryview(data)
    for kind, start, end in _chunks(data):
        if kind not in _PICTURE_CHUNKS:
            with contextlib.suppress(ValueError, zlib.error):  # Viewers skip a damaged one.
                _read_metadata(kind, data[start + 8 : end - 4], info)
            if start > kept_from:
                pieces.append(view[kept_from:start])
            kept_from = end
    image = Image.open(io.BytesIO(b"".join([*pieces, view[kept_from:]]) if pieces else data), formats=["PNG"])
    image.info.update(info.items())
    _fit_colour_key(image)
    return image


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's type, start and end, up to the last one or to where the file stops making sense."""
    start = len(SIGNATURE)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"IEND" or not kind.isalpha():
            return
        yield kind, start, start + length + 12
        start += length + 12


def _read_metadata(kind: bytes, content: bytes, info: dict[str, Any]) -> None:
    """Adds a chunk to `info`, under Pillow's name for it. Only the first of each name is inflated."""
    if kind == b"eXIf":
        info["exif"] = b"Exif\0\0" + content
    elif kind == b"sBIT" and content:
        info["significant_bits"] = content[0]
    elif kind == b"iCCP" and "icc_profile" not in info:
        info["icc_profile"] = None  # Also if this one is damaged.
        _, packed = content.split(b"\0", 1)
        info["icc_profile"] = zlib.decompressobj().decompress(packed[1:], _MAX_PROFILE_BYTES)
    elif kind in _TEXT_CHUNKS:
        name, rest = content.split(b"\0", 1)
        if (keyword := name.decode("latin-1")) in _ORIENTATION_KEYWORDS and keyword not in info:
            info[keyword] = ""
            text = _start_of_text(kind, rest)
            info[keyword] = text if keyword == "exif" else text.decode("latin-1")


def _start_of_text(kind: bytes, content: bytes) -> bytes:
    """The first _MAX_TEXT_BYTES of a text chunk, given what follows its keyword."""
    if kind == b"iTXt":
        is_packed = content.startswith(b"\1")
        _language, _translated_keyword, text = content[2:].split(b"\0", 2)
    else:
        is_packed = kind == b"zTXt"
        text = content[1:] if is_packed else content
    return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if is_packed else text[:_MAX_TEXT_BYTES]


def _fit_colour_key(image: ImageFile) -> None:
    """Scales the transparent grey to 8 bits. Pillow scales the samples, but leaves that at the file's depth."""
    if (key := image.info.get("transparency")) is None:
        return
    match image.tile[0].args:
        case "L;2" if key < 4:
            image.info["transparency"] = key * 85
        case "L;4" if key < 16:
            image.info["transparency"] = key * 17
