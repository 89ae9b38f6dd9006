"""Decoding of data URLs and base64, lenient about the variants that clients send."""

import binascii
from urllib.parse import unquote_to_bytes

from triptych_common.errors import InvalidMedia

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f\v"


def is_data_url(url: str) -> bool:
    return url[:256].lstrip()[:5].lower() == "data:"


def decode_data_url(url: str) -> bytes:
    """The bytes in a data URL. Its declared media type is ignored, since the encoder goes by the content."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise InvalidMedia("The data URL has no comma; write data:image/png;base64,<data>.")
    if "base64" in (word.strip() for word in header.lower().replace(":", ";").split(";")):
        return decode_base64(payload)
    return unquote_to_bytes(payload)


def decode_base64(text: str) -> bytes:
    """Decodes base64, allowing wrapped lines, missing padding, the URL-safe alphabet and percent escapes."""
    if text.startswith(("b'", 'b"')):
        raise InvalidMedia("The base64 starts with b', as Python prints bytes; call .decode() on it.")
    letters = (unquote_to_bytes(text) if "%" in text else text.encode()).translate(_URL_SAFE, _WHITESPACE).rstrip(b"=")
    try:
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidMedia(f"The data is not valid base64: {error}.") from None
