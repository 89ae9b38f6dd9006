"""JSON that a request or an answer carries as text."""

import json
from typing import Any

from pydantic_core import from_json

from triptych_llm.request import Tool, require

MAX_CHARS = 1 << 20
MAX_DEPTH = 64

_SCHEMA = f"a JSON object of at most 1 MiB that nests at most {MAX_DEPTH} deep"
_NO_PARAMETERS = '{"type": "object", "properties": {}, "additionalProperties": false}'


class JsonNesting:
    """Follows the braces and strings of JSON."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.in_string = False
        self._escaped = False

    def add(self, char: str) -> None:
        if self.in_string:
            self.in_string = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        elif char == '"':
            self.in_string = True
        elif char in "{}":
            self.depth += 1 if char == "{" else -1


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_object(text: str) -> dict[str, Any] | None:
    """None if it is not a JSON object, or nests too deeply."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) and _depth(value) <= MAX_DEPTH else None


def check_schema_size(text: str, param: str) -> None:
    require(len(text) <= MAX_CHARS, param, _SCHEMA)


def read_schema(text: str, param: str) -> dict[str, Any]:
    check_schema_size(text, param)
    schema = read_object(text)
    require(schema is not None, param, _SCHEMA)
    return schema or {}


def read_parameters(tool: Tool) -> dict[str, Any]:
    return read_schema(tool.parameters or _NO_PARAMETERS, f"{tool.param}.parameters")


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
