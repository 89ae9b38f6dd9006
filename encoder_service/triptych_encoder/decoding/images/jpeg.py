"""Tells a JPEG that lacks only its end marker, as some cameras and frame grabbers write it, from a truncated one."""

import io
import random
import re

from PIL import Image

SIGNATURE = b"\xff\xd8\xff"

_END_MARKER = b"\xff\xd9"
_SCAN_MARKER = b"\xff\xda"
_SCAN_HEADER = re.compile(_SCAN_MARKER + rb"\0[\x08\x0a\x0c\x0e]([\x01-\x04])")
_NOISE = random.Random(0).randbytes(64).replace(b"\xff", b"")
# A decoder that stopped at the end of a restart interval skips ahead to the next marker, so each of them is here.
_FILLER = _NOISE + b"".join(bytes([0xFF, marker]) + _NOISE for marker in range(0xD0, 0xD8))


def with_end_marker(data: bytes) -> bytes | None:
    """The file with its end marker, or None if it lacks more than that.

    Given the marker, the decoder makes up whatever is missing without a word. So the file is decoded with and without
    noise before the marker: only a whole one ignores the noise.
    """
    body = data.rstrip(b"\xff")  # Half a marker.
    try:
        is_whole = _has_every_scan(body) and _histogram(body + _END_MARKER) == _histogram(body + _FILLER + _END_MARKER)
    except OSError:
        return None
    return body + _END_MARKER if is_whole else None


def _histogram(data: bytes) -> list[int]:
    return Image.open(io.BytesIO(data), formats=["JPEG"]).histogram()


def _has_every_scan(data: bytes) -> bool:
    """Whether the file's scans, if they are whole, give all 64 coefficients of each channel to their last bit."""
    file = io.BytesIO(data)
    image = Image.open(file, formats=["JPEG"])
    first_scan = data.rfind(_SCAN_MARKER, 0, file.tell())  # Any before it are a thumbnail's.
    coefficients = 0
    for scan in _SCAN_HEADER.finditer(data, first_scan):
        channels = scan[1][0]
        band_at = scan.end() + 2 * channels
        first, last, bits = data[band_at : band_at + 3].ljust(3, b"\1")
        if not image.info.get("progressive"):
            coefficients += 64 * channels
        elif not bits & 0x0F:
            coefficients += (last - first + 1) * channels
    return coefficients >= 64 * len(image.getbands())
