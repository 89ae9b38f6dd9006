"""Errors for a body that is not JSON. They explain and locate the faults in a string, which its sender cannot see."""

import re
import secrets
from typing import Any

import pydantic_core

_SURROGATE = (
    r"The text has a lone surrogate (\ud800 to \udfff), which is half of a character such as an emoji. "
    "Cut text only between whole characters, or call toWellFormed() on it in JavaScript"
)
_CAUSES = {  # By how the parser's message starts.
    "lone leading surrogate": _SURROGATE,
    "unexpected end of hex escape": _SURROGATE,
    "invalid unicode code point": "The text is not valid UTF-8, which JSON must be",
}
_POSITION = re.compile(r"at line (\d+) column (\d+)$")
_MARK = secrets.token_hex(16)


def explain(body: bytes, complaint: str) -> tuple[tuple[int | str, ...], str]:
    """The path of the value at fault, which is empty if that is unknown, and a message, from the parser's complaint."""
    cause = next((cause for start, cause in _CAUSES.items() if complaint.startswith(start)), None)
    if not cause or not (position := _POSITION.search(complaint)):
        return (), f"Invalid JSON: {complaint}"
    offset = _offset(body, *map(int, position.groups()))
    return _path_of_string(body, offset), f"{cause} ({position[0]})"


def _offset(body: bytes, line: int, column: int) -> int:
    """The offset of a position whose line and column count from 1, and whose column counts bytes."""
    start = 0
    for _ in range(line - 1):
        start = body.index(b"\n", start) + 1
    return start + column - 1


def _path_of_string(body: bytes, offset: int) -> tuple[int | str, ...]:
    """The path of the string that is open at `offset`, or nothing if that is a key.

    The string is ended early with a mark, and is then the last value in all that comes before.
    """
    quote = body.rfind(b'"', 0, offset)  # It opens the string, or is escaped within it.
    try:
        value: Any = pydantic_core.from_json(body[: quote + 1] + f'{_MARK}"'.encode(), allow_partial=True)
    except ValueError:
        return ()
    path: list[int | str] = []
    while value and isinstance(value, dict | list):
        path.append(next(reversed(value)) if isinstance(value, dict) else len(value) - 1)
        value = value[path[-1]]  # type: ignore[index]
    return tuple(path) if isinstance(value, str) and value.endswith(_MARK) else ()
