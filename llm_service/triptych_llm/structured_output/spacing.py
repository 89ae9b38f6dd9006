"""Learns how an answer lays out its JSON, to guess the white space that a grammar leaves open."""

import copy
from typing import NamedTuple, Self

SPACE = b" \t\r\n"
_QUOTE, _BACKSLASH, _COMMA, _COLON = b'"\\,:'
_OPENERS = b"{["
_CLOSERS = b"}]"


class _Gap(NamedTuple):
    """White space that the answer has had, and how deep in brackets."""

    text: bytes
    depth: int

    def at(self, depth: int) -> bytes:
        """With the indentation of another depth."""
        before, line_break, indent = self.text.rpartition(b"\n")
        if not line_break:
            return self.text
        return before + line_break + indent[:1] * (len(indent) * depth // self.depth)


class JsonSpacing:
    """Reads an answer, and keeps the white space that last followed each opening bracket, comma and colon."""

    def __init__(self) -> None:
        self._open = b""  # The brackets that are not closed yet.
        self._in_string = False
        self._is_escaped = False
        self._last = 0  # The last byte that is not white space.
        self._written = b""  # The white space since then.
        self._gaps: dict[tuple[int, int], _Gap] = {}  # By the innermost bracket and the byte before.

    def copy(self) -> Self:
        other = copy.copy(self)
        other._gaps = self._gaps.copy()
        return other

    def add(self, text: bytes) -> None:
        for byte in text:
            if self._in_string:
                self._in_string = self._is_escaped or byte != _QUOTE
                self._is_escaped = byte == _BACKSLASH and not self._is_escaped
            elif self._open and byte in SPACE:
                self._written += bytes([byte])
            elif self._open or byte in _OPENERS:
                self._add_outside_strings(byte)

    def lead_to(self, following: bytes) -> bytes:
        """A guess at the next bytes, given all the bytes that may come after any white space. It may be empty."""
        is_known = len(following) == 1
        if not self._open or self._in_string or not (is_known or self._last == _COLON):
            return b""
        gap = self._usual_gap(closes=is_known and following in _CLOSERS)
        if gap is None or not gap.startswith(self._written):
            return b""
        return gap.removeprefix(self._written) + (following if is_known else b"")

    def _add_outside_strings(self, byte: int) -> None:
        if self._open and byte not in _CLOSERS:
            self._gaps[self._open[-1], self._last] = _Gap(self._written, len(self._open))
        if byte in _OPENERS:
            self._open += bytes([byte])
        elif byte in _CLOSERS:
            self._open = self._open[:-1]
        self._in_string = byte == _QUOTE
        self._last = byte
        self._written = b""

    def _usual_gap(self, closes: bool) -> bytes | None:
        """None while the answer has not shown whether it breaks its lines."""
        bracket = self._open[-1]
        depth = len(self._open)
        if not closes and (seen := self._gaps.get((bracket, self._last))):
            return seen.at(depth)
        if self._last == _COLON:
            return b" "
        if not (closes or self._last in (bracket, _COMMA)):
            return b""
        first = self._gaps.get((bracket, bracket)) or self._gaps.get((self._open[0], self._open[0]))
        if first is None:
            return None
        if self._last == _COMMA and b"\n" not in first.text:
            return self._gaps.get((bracket, _COLON), _Gap(b" ", depth)).text
        return first.at(depth - closes)
