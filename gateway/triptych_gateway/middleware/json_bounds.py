"""Limits on the values in a JSON body, checked as it arrives.

A parsed value takes hundreds of bytes, and a long number takes quadratic time, so a limit on the body's size bounds
neither the memory nor the time that parsing needs.
"""

from triptych_common.errors import TooLarge

_MAX_VALUES = 500_000
_MAX_CONTAINERS = 100_000
_MAX_QUOTES = 4 * _MAX_VALUES + 2 * _MAX_CONTAINERS  # A string and its key for each value, a key for each container.
_MAX_DIGITS = 20 * _MAX_VALUES
_DIGITS = b"0123456789"


class JsonBounds:
    """A running count of what one JSON text holds outside its strings. It does not check that the text is valid."""

    def __init__(self) -> None:
        self._commas = 0
        self._containers = 0
        self._quotes = 0
        self._digits = 0
        self._open_escape = b""  # A backslash that ended the last piece.

    def feed(self, piece: bytes) -> None:
        """Counts the next piece of the text, which may be cut anywhere. Raises TooLarge once it is over a limit."""
        structure = self._outside_strings(piece)
        self._commas += structure.count(b",")
        self._containers += structure.count(b"[") + structure.count(b"{")
        self._digits += len(structure) - len(structure.translate(None, _DIGITS))
        if self._commas >= _MAX_VALUES or self._containers > _MAX_CONTAINERS or self._quotes > _MAX_QUOTES:
            raise TooLarge(
                f"The JSON may have at most {_MAX_VALUES:,} values, and {_MAX_CONTAINERS:,} arrays and objects."
            )
        if self._digits > _MAX_DIGITS:
            raise TooLarge(f"The JSON may have at most {_MAX_DIGITS:,} digits in all of its numbers.")

    def _outside_strings(self, piece: bytes) -> bytes:
        text = self._open_escape + piece
        if b"\\" in text:
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        runs = text.split(b'"')  # They are inside and outside strings by turns.
        first_outside = self._quotes % 2
        self._quotes += len(runs) - 1
        return b"".join(runs[first_outside::2])
