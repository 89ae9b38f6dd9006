"""Gemma 4's calls. Their arguments are like JSON, but keys have no quotes, and a string is raw between two tags."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from triptych_llm.structured_output.calls.arguments_writer import NOTHING, ArgumentsWriter
from triptych_llm.structured_output.calls.base import SAMPLE_ID, CallFormat
from triptych_llm.structured_output.calls.branches import Branch, Schemas, json_rule_of
from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.calls.stream import CallStream, Reading
from triptych_llm.structured_output.json_text import MAX_DEPTH, as_json, read_object
from triptych_llm.structured_output.lark import Tags
from triptych_llm.structured_output.schema.node import Json

_QUOTE = '<|"|>'
_PREFIX = "call:"
_MARKUP = ",{}[]<\n"
_BARE_KEY = r'[^\s:,{}\[\]<"]([^:,{}\[\]<\n]*[^\s:,{}\[\]<])?'


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallFormat):
    """`call:name{key:value,…}` between two tags."""

    @property
    def example(self) -> str:
        return self.write("NAME", '{"KEY": "VALUE"}')

    def write(self, name: str, arguments: str, call_id: str = SAMPLE_ID) -> str:
        values = read_object(arguments)
        return f"{self.opener}{_PREFIX}{name}{arguments if values is None else _written(values)}{self.closer}"

    def read(self, stream: CallStream) -> Reading[bool]:
        if not (yield from stream.expect(_PREFIX)) or not (name := (yield from stream.tool_name())):
            return False
        start = stream.position
        if not (yield from stream.expect("{")):
            return False
        if not (yield from stream.expect("}")) and (yield from _read_key(stream)) is None:
            return False
        stream.position = start
        stream.begin_call(name)
        if (yield from _read_value(stream, depth=0)):
            stream.end_call()
        return True

    def call_rule(self, name: str, arguments: str, tags: Tags) -> str:
        return f"{tags(_PREFIX + name)} {arguments} {tags(self.closer)}"

    def arguments_rule(self, schema: Json, types: ParameterTypes, tags: Tags) -> str:
        return _Writer(schema, tags).write()


GEMMA = GemmaCalls(parser_names=("gemma4",), opener="<|tool_call>", closer="<tool_call|>", inner_tags=(_QUOTE,))


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_written_key(key)}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else as_json(value)


def _written_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else _written(key)


def _read_value(stream: CallStream, depth: int) -> Reading[bool]:
    """Passes a value on as JSON. False where it goes wrong, and then all that was not passed on is unread."""
    if (yield from stream.expect(_QUOTE)):
        stream.add_arguments('"')
        is_whole = yield from _read_string(stream, stream.add_to_string)
        stream.add_arguments('"' if is_whole else "")
        return is_whole
    if depth < MAX_DEPTH and (yield from stream.take("{")):
        return (yield from _read_items(stream, "{", "}", lambda: _read_member(stream, depth + 1)))
    if depth < MAX_DEPTH and (yield from stream.take("[")):
        return (yield from _read_items(stream, "[", "]", lambda: _read_value(stream, depth + 1)))
    start = stream.position
    word = yield from stream.take_while(lambda char: char not in _MARKUP)
    if not word or not (yield from stream.peek()):
        stream.position = start
        return False
    stream.add_arguments(_word_as_json(word.strip()))
    return True


def _read_string(stream: CallStream, add: Callable[[str], None]) -> Reading[bool]:
    """From within the quotes. False if the answer ends there."""
    while not (yield from stream.take(_QUOTE)):
        if not (char := (yield from stream.next())):
            return False
        add(char)
    return True


def _read_items(stream: CallStream, opener: str, closer: str, read_item: Callable[[], Reading[bool]]) -> Reading[bool]:
    """From within the brackets of an object or a list."""
    stream.add_arguments(opener)
    is_first = True
    while not (yield from stream.expect(closer)):
        if not is_first:
            if not (yield from stream.take(",")):
                return False
            if (yield from stream.expect(closer)):
                break
            stream.add_arguments(", ")
        is_first = False
        if not (yield from read_item()):
            return False
    stream.add_arguments(closer)
    return True


def _read_member(stream: CallStream, depth: int) -> Reading[bool]:
    start = stream.position
    if (key := (yield from _read_key(stream))) is None:
        stream.position = start
        return False
    stream.add_arguments(f"{as_json(key)}: ")
    return (yield from _read_value(stream, depth))


def _read_key(stream: CallStream) -> Reading[str | None]:
    """Reads a key and its colon."""
    chars: list[str] = []
    if (yield from stream.expect(_QUOTE)):
        yield from _read_string(stream, chars.append)
        key = "".join(chars)
    elif not (key := (yield from stream.take_while(lambda char: char not in ":" + _MARKUP)).strip()):
        return None
    elif key[0] == key[-1] == '"':  # As in JSON.
        key = key[1:-1]
    return key if (yield from stream.expect(":")) else None


def _word_as_json(word: str) -> str:
    """A number or a constant. Anything else is a string whose quotes the model forgot."""
    try:
        from_json(word, allow_inf_nan=False)
    except ValueError:
        return "null" if word == "None" else as_json(word)  # The first templates write that.
    return word


class _Writer(ArgumentsWriter):
    separator = ","
    free_key = f"/{_BARE_KEY}/"

    def __init__(self, schema: Json, tags: Tags) -> None:
        super().__init__(schema, tags)
        self._values: dict[tuple[int, ...], str | None] = {}  # By the identities of their schemas.

    def arguments(self, branch: Branch) -> str | None:
        return self.any_of(self._containers(branch))

    def named_member(self, key: str, schemas: Schemas) -> str | None:
        value = None if _QUOTE in key else self._value(schemas)
        return value and f"{self._literal(_written_key(key) + ':')} {value}"

    def unnamed_member(self, key_lexeme: str, schemas: Schemas) -> str | None:
        value = self._value(schemas)
        return value and f"{self.ending_in(key_lexeme, ':')} {value}"

    def ordered(self, keys: list[str]) -> list[str]:
        """As the template shows them to the model, and as it has learned to write them."""
        return sorted(keys, key=str.lower)

    def _value(self, schemas: Schemas) -> str | None:
        identity = tuple(sorted({id(each) for each in schemas if each is not True}))
        if identity not in self._values:
            self._values[identity] = name = self.new_rule()
            branches = self.branches(schemas)
            scalars = json_rule_of([(branch, branch.types - {"string", "array", "object"}) for branch in branches])
            containers = [each for branch in branches for each in self._containers(branch)]
            if body := self.any_of([scalars, *map(self._string, branches), *containers]):
                self.define(name, body)
            else:
                self._values[identity] = None
        return self._values[identity]

    def _string(self, branch: Branch) -> str | None:
        lexeme = self.string_lexeme(branch, [_QUOTE])
        return lexeme and f"{self.tags(_QUOTE)} {self.ending_in(lexeme, _QUOTE)}"

    def _containers(self, branch: Branch) -> list[str | None]:
        if branch.types.isdisjoint(("array", "object")):
            return []
        if (literals := branch.literals()) is not None:
            writable = (each for each in literals if json.dumps(_QUOTE)[1:-1] not in json.dumps(each))
            return [self._literal(_written(each)) for each in writable if isinstance(each, list | dict)]
        members = self.members(branch) if "object" in branch.types else None
        items = self._items(branch) if "array" in branch.types else None
        return [members and f'"{{" {members} "}}"', items and f'"[" {items} "]"']

    def _items(self, branch: Branch) -> str | None:
        least, most = branch.bounds("Items")
        num_listed = max(map(len, branch.values("prefixItems")), default=0)
        if most is not None:
            num_listed = min(num_listed, most)
        other = self._value(branch.item_schemas(num_listed))
        rest = self.repeated(other, least - num_listed, most and most - num_listed, is_first=not num_listed)
        for index in reversed(range(num_listed)):
            taken = self.followed(self._value(branch.item_schemas(index)), rest, is_first=not index)
            rest = self.any_of([taken, NOTHING if index >= least else None])
        return rest

    def _literal(self, text: str) -> str:
        return " ".join(map(self.tags, re.split(f"({re.escape(_QUOTE)})", text)))
