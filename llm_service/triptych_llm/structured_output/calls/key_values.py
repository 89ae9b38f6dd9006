"""Calls with a pair of tags for each argument: the XML of Qwen3.5 and Qwen3-Coder, and GLM's.

A string stands there as it is, and any other value as JSON. So only the tool's schema tells 1 from "1".
"""

import json
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from triptych_llm.structured_output.calls.arguments_writer import ArgumentsWriter
from triptych_llm.structured_output.calls.base import SAMPLE_ID, CallFormat
from triptych_llm.structured_output.calls.branches import Branch, Schemas, json_rule_of
from triptych_llm.structured_output.calls.parameter_types import ANY_TYPE, ParameterTypes, Types, type_of
from triptych_llm.structured_output.calls.stream import CallStream, Reading
from triptych_llm.structured_output.json_text import JsonNesting, as_json, read_object
from triptych_llm.structured_output.lark import Tags, text_without
from triptych_llm.structured_output.schema.node import Json

_NOT_IN_KEYS = "<>\n"
_SPACE = " \t\r\n"
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # Qwen's templates write these.
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBERS = {"integer": _INTEGER, "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"}

# For each type but the string: the characters that a value may begin with, and a pattern of what passes for one.
_LOOKS = {
    "null": ("nN", "null|None"),
    "boolean": ("tfTF", "[tT]rue|[fF]alse"),
    **dict.fromkeys(_NUMBERS, ("-0123456789", _NUMBERS["number"])),
    "array": ("[", r"\[(?s:.*)"),
    "object": ("{", r"\{(?s:.*)"),
}


@dataclass(frozen=True, kw_only=True)
class KeyValueCalls(CallFormat):
    """The tool's name, and then each key and its value between tags."""

    opener: str = "<tool_call>"
    closer: str = "</tool_call>"
    needs_types: bool = True
    name_tags: tuple[str, str] = ("", "")
    key_tags: tuple[str, str]
    value_tags: tuple[str, str]
    tail: str = ""  # After the last value.
    gap: str = ""  # After the name, each key and each value.
    padding: str = ""  # Between a value and its closing tag.
    early_ends: tuple[str, ...] = ()  # What shows that the model has forgotten that tag.

    @property
    def example(self) -> str:
        return self.write("NAME", '{"KEY": "VALUE"}')

    def write(self, name: str, arguments: str, call_id: str = SAMPLE_ID) -> str:
        values = read_object(arguments)
        members = arguments if values is None else "".join(self._member(*each) for each in values.items())
        return f"{self.opener}{self._head(name)}{members}{self.tail}{self.closer}"

    def read(self, stream: CallStream) -> Reading[bool]:
        before, after = self.name_tags
        if not (yield from stream.expect(before.strip())) or not (name := (yield from stream.tool_name())):
            return False
        start = stream.position + len(after)
        if not (yield from stream.take(after)) or not (yield from self._has_members_or_end(stream)):
            return False
        stream.position = start
        stream.begin_call(name)
        yield from self._read_members(stream, stream.tools[name])
        return True

    def call_rule(self, name: str, arguments: str, tags: Tags) -> str:
        return f"{tags(self._head(name))} {arguments} {tags(self.tail)} {tags(self.closer)}"

    def arguments_rule(self, schema: Json, types: ParameterTypes, tags: Tags) -> str:
        return _Writer(self, schema, types, tags).write()

    def _head(self, name: str) -> str:
        return name.join(self.name_tags) + self.gap

    def _member(self, key: str, value: Any) -> str:
        text = value if isinstance(value, str) else as_json(value)
        return key.join(self.key_tags) + self.gap + (text + self.padding).join(self.value_tags) + self.gap

    def _has_members_or_end(self, stream: CallStream) -> Reading[bool]:
        return (yield from self._read_end(stream)) or (yield from self._read_key(stream)) is not None

    def _read_end(self, stream: CallStream) -> Reading[bool]:
        """A model may forget the tail."""
        return (yield from stream.expect(self.tail.strip() or self.closer)) or (yield from stream.take(self.closer))

    def _read_key(self, stream: CallStream) -> Reading[str | None]:
        """Reads up to the value."""
        if not (yield from stream.expect(self.key_tags[0])):
            return None
        key = yield from stream.take_while(lambda char: char not in _NOT_IN_KEYS)
        if not (yield from stream.take(self.key_tags[1])):
            return None
        if not self.value_tags[0]:
            yield from stream.take(self.gap)
        elif not (yield from stream.expect(self.value_tags[0])):
            return None
        return key.strip()

    def _read_members(self, stream: CallStream, types: ParameterTypes) -> Reading[None]:
        stream.add_arguments("{")
        separator = ""
        while not (yield from self._read_end(stream)):
            start = stream.position
            if (key := (yield from self._read_key(stream))) is None:
                stream.position = start
                return
            stream.add_arguments(f"{separator}{as_json(key)}: ")
            separator = ", "
            if not (yield from self._read_value(stream, types.of_key(key))):
                return
        stream.add_arguments("}")
        stream.end_call()

    def _read_value(self, stream: CallStream, types: Types) -> Reading[bool]:
        """False if the answer ends within it. What can only be a string is passed on as it comes."""
        first = yield from stream.peek()
        others = [_LOOKS[name][0] for name in types - {"string"}]
        if "string" in types and not any(first in initials + _SPACE for initials in others):
            return (yield from self._read_string(stream))
        is_json = types != ANY_TYPE and any(first == _LOOKS[name][0] for name in types & {"array", "object"})
        nesting = JsonNesting(depth=0)
        chars: list[str] = []
        while (is_json and nesting.in_string) or not (yield from self._read_value_end(stream)):
            if not (char := (yield from stream.next())):
                stream.add_arguments("".join(chars))
                return False
            chars.append(char)
            nesting.add(char)
        stream.add_arguments(_typed("".join(chars), types))
        return True

    def _read_string(self, stream: CallStream) -> Reading[bool]:
        stream.add_arguments('"')
        while not (yield from self._read_value_end(stream)):
            if not (char := (yield from stream.next())):
                return False
            stream.add_to_string(char)
        stream.add_arguments('"')
        return True

    def _read_value_end(self, stream: CallStream) -> Reading[bool]:
        if (yield from stream.peek()) not in "\n<":
            return False
        start = stream.position
        yield from stream.take(self.padding)
        if (yield from stream.take(self.value_tags[1])):
            return True
        for end in self.early_ends:
            stream.position = start
            if (yield from stream.take(self.padding + end)):
                stream.position = start
                return True
        stream.position = start
        return False


QWEN_XML = KeyValueCalls(
    parser_names=("qwen3_coder", "qwen3_xml"),
    separator="\n",
    name_tags=("\n<function=", ">"),
    key_tags=("<parameter=", ">"),
    value_tags=("", "</parameter>"),
    tail="</function>\n",
    gap="\n",
    padding="\n",
    early_ends=("<parameter=", "</function>\n</tool_call>"),
)
GLM, GLM_ON_LINES = (
    KeyValueCalls(
        parser_names=("glm45", "glm47"),
        separator=gap,
        inner_tags=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        key_tags=("<arg_key>", "</arg_key>"),
        value_tags=("<arg_value>", "</arg_value>"),
        gap=gap,
    )
    for gap in ("", "\n")
)


def _typed(text: str, types: Types) -> str:
    """A value as JSON. It is a string unless it reads as another type that its parameter may have."""
    word = text.strip(_SPACE)
    word = _PYTHONS.get(word, word)
    try:
        found = type_of(from_json(word, allow_inf_nan=False))
    except ValueError:
        return as_json(text)
    return word if found != "string" and (found in types or "string" not in types) else as_json(text)


class _Writer(ArgumentsWriter):
    separator = ""
    free_key = r"/[^<>\s]+/"

    def __init__(self, form: KeyValueCalls, schema: Json, types: ParameterTypes, tags: Tags) -> None:
        super().__init__(schema, tags)
        self._form = form
        self._types = types
        self._markup = (form.value_tags[1], *form.early_ends)
        self._value_end = form.padding + form.value_tags[1]

    def arguments(self, branch: Branch) -> str | None:
        if (literals := branch.literals()) is None:
            return self.members(branch)
        return self.any_of(self.members(Branch({}, (_exactly(each),))) for each in literals)

    def named_member(self, key: str, schemas: Schemas) -> str | None:
        if key != key.strip() or any(char in key for char in _NOT_IN_KEYS):
            return None
        return self._member(json.dumps(key), self._value(schemas, self._types.of_key(key)))

    def unnamed_member(self, key_lexeme: str, schemas: Schemas) -> str | None:
        return self._member(key_lexeme, self._value(schemas, self._types.of_key(None)))

    def _member(self, key_lexeme: str, value: str | None) -> str | None:
        form = self._form
        key = f"{self.tags(form.key_tags[0])} {self.ending_in(key_lexeme, form.key_tags[1])}"
        gap = self.tags(form.gap)
        return value and f"{key} {gap} {self.tags(form.value_tags[0])} {value} {gap}"

    def _value(self, schemas: Schemas, read_as: Types) -> str | None:
        """With its closing tag. `read_as` are the types that the parser will try."""
        branches = self.branches(schemas)
        if any(not branch.parts for branch in branches):
            return self.ending_in(text_without(self._markup), self._value_end)
        lexemes: list[str | None] = []
        as_json_rule = [(branch, branch.types - {"string"}) for branch in branches]
        if any("string" in branch.types for branch in branches):
            lexemes, as_json_rule = self._beside_strings(branches, read_as)
        rule = json_rule_of(as_json_rule)
        options = [self.ending_in(lexeme, self._value_end) for lexeme in filter(None, lexemes)]
        return self.any_of([*options, rule and f"{rule} {self.tags(self._value_end)}"])

    def _beside_strings(
        self, branches: list[Branch], read_as: Types
    ) -> tuple[list[str | None], list[tuple[Branch, Types]]]:
        """The lexemes of a value that may be a string, and what is left for a JSON rule.

        No string may pass for another type. Nor may it begin as the JSON rule's values do, since the lexer would go on
        with the string where the value ends. So words and plain numbers are lexemes too.
        """
        lexemes: list[str | None] = []
        left = []
        for branch in branches:
            literals = branch.literals()
            words = branch.allowed_among([None, True, False]) if literals is None else literals
            lexemes += (json.dumps(as_json(each)) for each in words if not isinstance(each, str))
            types = branch.types - {"string", "null", "boolean"} if literals is None else frozenset()
            if branch.has_only_types:
                lexemes += (f"/{_NUMBERS[name]}/" for name in sorted(types & _NUMBERS.keys()))
                types -= _NUMBERS.keys()
            left.append((branch, frozenset(types)))
        unlike = sorted({rf"/[ \t\r\n]*({_LOOKS[name][1]})[ \t\r\n]*/" for name in read_as - {"string"}})
        if any(types & _NUMBERS.keys() for _, types in left):
            unlike.append("/[-0-9](?s:.*)/")
        return lexemes + [self.string_lexeme(branch, self._markup, unlike) for branch in branches], left


def _exactly(arguments: Json) -> Json:
    """The schema of one object."""
    properties = {key: {"const": value} for key, value in arguments.items()}
    return {"properties": properties, "required": list(arguments), "additionalProperties": False}
