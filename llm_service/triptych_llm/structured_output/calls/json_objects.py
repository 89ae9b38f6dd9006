"""Calls as JSON objects with a name and arguments: Hermes's, which Qwen took up, and Llama's."""

import json
import re
from dataclasses import dataclass

from triptych_llm.structured_output.calls.base import SAMPLE_ID, CallFormat
from triptych_llm.structured_output.calls.stream import CallStream, Reading
from triptych_llm.structured_output.json_text import JsonNesting, read_object
from triptych_llm.structured_output.lark import Tags

_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_FIRST_KEYS = ('{"name"', '{"type"', '{"arguments"', '{"parameters"')
_ONLY_IN_STRINGS = "<_\\"  # Every opener has one of the first two.


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallFormat):
    """One object for each call, on a line between two tags if there are any."""

    arguments_key: str

    def write(self, name: str, arguments: str, call_id: str = SAMPLE_ID) -> str:
        return f"{self.opener}{self.head(name)}{arguments}}}{self._gap}{self.closer}"

    def read(self, stream: CallStream) -> Reading[bool]:
        return read_call_object(stream)

    def call_rule(self, name: str, arguments: str, tags: Tags) -> str:
        return f"{tags(self.head(name))} {arguments} {tags('}' + self._gap)} {tags(self.closer)}"

    def head(self, name: str) -> str:
        """From the opener to the arguments."""
        return f'{self._gap}{{"name": "{name}", "{self.arguments_key}": '

    @property
    def _gap(self) -> str:
        return "\n" if self.opener else ""


TAGGED = JsonCalls(
    parser_names=("hermes", "qwen3_json"),
    opener="<tool_call>",
    closer="</tool_call>",
    separator="\n",
    arguments_key="arguments",
)
BARE = JsonCalls(
    parser_names=("llama3_json", "llama4_json"),
    separator="; ",
    lead="<|python_tag|>",
    one_per_turn=True,
    arguments_key="parameters",
)


def read_call_object(stream: CallStream) -> Reading[bool]:
    """Reads an object, and says whether it is a call. A model may forget its last brace."""
    start = stream.position
    nesting = JsonNesting(depth=0)
    if not (yield from _first_key(stream, nesting)) or not (yield from _skip_json(stream, nesting, stop_depth=2)):
        return False
    if head := _HEAD.fullmatch(stream.since(start)):
        if head[1] not in stream.tools:
            return False
        yield from read_arguments(stream, head[1])
        yield from _skip_json(stream, JsonNesting(depth=1))
        return True
    call = _whole_call(stream.since(start)) if (yield from _skip_json(stream, nesting)) else None
    if not call or call[0] not in stream.tools:
        return False
    stream.begin_call(call[0])
    stream.add_arguments(call[1])
    stream.end_call()
    return True


def read_arguments(stream: CallStream, name: str) -> Reading[None]:
    """Begins a call, and passes on its arguments as they come. Their first brace has been read."""
    stream.begin_call(name)
    stream.add_arguments("{")
    nesting = JsonNesting(depth=1)
    while nesting.depth:
        if not (char := (yield from stream.next())):
            return
        stream.add_arguments(char)
        nesting.add(char)
    stream.end_call()


def _first_key(stream: CallStream, nesting: JsonNesting) -> Reading[bool]:
    """Whether an object starts here with a key that a call has."""
    start = ""
    while start not in _FIRST_KEYS:
        char = yield from stream.next()
        start += char.strip()
        if not char or not any(key.startswith(start) for key in _FIRST_KEYS):
            return False
        nesting.add(char)
    return True


def _skip_json(stream: CallStream, nesting: JsonNesting, stop_depth: int = 0) -> Reading[bool]:
    """Reads to the object's end, or to `stop_depth`. False if it meets what cannot be JSON, which stays unread.

    Two attempts that overlap disagree on what is within strings, so one of them ends at the next opener.
    """
    while nesting.depth not in (0, stop_depth):
        char = yield from stream.peek()
        if not char or (char in _ONLY_IN_STRINGS and not nesting.in_string):
            return False
        stream.position += 1
        nesting.add(char)
    return True


def _whole_call(text: str) -> tuple[str, str] | None:
    """The name and arguments of a call whose keys are in another order, or whose arguments are no object."""
    call = read_object(text) or {}
    arguments = call.get("arguments", call.get("parameters", {} if call.keys() <= {"name", "type"} else False))
    if arguments in (None, "", []):  # Ways in which models say that there are none.
        arguments = {}
    elif isinstance(arguments, str):
        arguments = read_object(arguments)
    if not isinstance(name := call.get("name"), str) or not isinstance(arguments, dict):
        return None
    try:
        return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except ValueError:  # A number such as 1e999 was read as infinity.
        return None
