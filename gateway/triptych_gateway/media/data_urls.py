"""Decoding of data URLs and base64, lenient about the variants that clients send.

A URL is decoded in small pieces, so that neither the memory nor the time of one step grows with its length.
"""

import binascii
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from triptych_common.errors import InvalidMedia, TooLarge

_PIECE_CHARS = 32 << 10
_ESCAPED_PIECE_CHARS = 4 << 10  # Percent escapes take far longer than base64.
_MAX_HEADER_CHARS = 4096
_MAX_FRAMES = 16_384
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f\v"
_JPEG_START = b"\xff\xd8"
_BASE64_FLAG = re.compile(r"[:;]\s*+base64\s*+[;,]")
# Browsers leave commas in a parameter, as in codecs=vp8,opus. A colon or markup shows that the data has begun.
_REST_OF_HEADER = re.compile(r"[^:<]*?;\s*+base64\s*+,")


def is_data_url(url: str) -> bool:
    return url[:256].lstrip()[:5].lower() == "data:"


def as_url(text: str) -> str:
    """A URL as it is, and bare base64 as a data URL."""
    return text if ":" in text[:256] else f"data:;base64,{text}"


def decode_data_url(url: str, is_video: bool = False) -> Iterator[bytes]:
    """Yields the bytes in a data URL. Its declared media type is ignored, since the encoder goes by the content.

    A video may be a list of JPEG frames in base64, with commas between them. Their bytes follow one another.
    """
    header = _header(url)
    start = len(header)
    if not _BASE64_FLAG.search(header):
        return _unescape(url, start, len(url))
    if is_data_url(url[start : start + 256]):
        raise InvalidMedia("The data URL holds another data URL; write data:<type>;base64, only once.")
    if url.find(",", start) < 0:
        return _decode_base64(url, start, len(url))
    if not is_video:
        raise InvalidMedia("The data is not valid base64: it has a comma. Only a video_url may list frames.")
    return _decode_frames(url, start)


def _header(url: str) -> str:
    """What stands before the data, with its comma, in lower case and with as many characters as in the URL."""
    opening = url[:_MAX_HEADER_CHARS].encode("ascii", "replace").decode().lower()
    before, comma, _ = opening.partition(",")
    if not comma:
        raise InvalidMedia("The data URL has no comma after its type; write data:image/png;base64,<data>.")
    header = before + comma
    if "=" in header and not _BASE64_FLAG.search(header) and (rest := _REST_OF_HEADER.match(opening, len(header))):
        return header + rest[0]
    return header


def _decode_frames(url: str, start: int) -> Iterator[bytes]:
    """Yields the bytes of each frame in a list. They must be JPEGs, or the encoder could not tell them apart."""
    for number in range(1, _MAX_FRAMES + 1):
        comma = url.find(",", start)
        opening = b""
        try:
            for piece in _decode_base64(url, start, len(url) if comma < 0 else comma):
                opening = (opening + piece[: len(_JPEG_START)])[: len(_JPEG_START)]
                yield piece
        except InvalidMedia as error:
            raise InvalidMedia(f"Frame {number} of the list: {error.message}") from None
        if opening != _JPEG_START:
            raise InvalidMedia(f"Frame {number} of the list is not a JPEG file.")
        if comma < 0:
            return
        start = comma + 1
    raise TooLarge(f"A data URL may list at most {_MAX_FRAMES:,} frames.")


def _decode_base64(url: str, start: int, stop: int) -> Iterator[bytes]:
    """Decodes a span, allowing wrapped lines, missing padding, the URL-safe alphabet and percent escapes."""
    if url.startswith(("b'", 'b"'), start):
        raise InvalidMedia("The base64 starts with b', as Python prints bytes; call .decode() on it.")
    held = b""  # Letters that do not yet fill a group of four.
    padded = False
    for piece in _unescape(url, start, stop):
        letters, padding, after = piece.translate(_URL_SAFE, _WHITESPACE).partition(b"=")
        if (padded and letters) or after.strip(b"="):
            raise InvalidMedia("The data is not valid base64: it goes on after its padding (=).")
        padded |= bool(padding)
        letters = held + letters
        whole = len(letters) - len(letters) % 4
        held = letters[whole:]
        yield _decode_groups(letters[:whole])
    if len(held) == 1:
        raise InvalidMedia("The data is not valid base64: it is cut short, or has a character too many.")
    yield _decode_groups(held + b"=" * (-len(held) % 4))


def _decode_groups(letters: bytes) -> bytes:
    try:
        return binascii.a2b_base64(letters, strict_mode=True)
    except binascii.Error as error:
        raise InvalidMedia(f"The data is not valid base64: {error}.") from None


def _unescape(url: str, start: int, stop: int) -> Iterator[bytes]:
    """Yields a span with its percent escapes decoded. No cut falls within an escape."""
    while start < stop:
        cut = min(start + _PIECE_CHARS, stop)
        if url.find("%", start, cut) < 0:
            yield url[start:cut].encode()
        else:
            cut = min(start + _ESCAPED_PIECE_CHARS, cut)
            if cut < stop and (escape := url.rfind("%", cut - 2, cut)) >= 0:
                cut = escape
            yield unquote_to_bytes(url[start:cut])
        start = cut
