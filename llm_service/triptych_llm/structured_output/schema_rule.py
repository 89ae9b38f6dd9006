"""Makes a rule of a JSON schema."""

import functools
import re
from collections.abc import Iterator

from triptych_common.errors import InvalidRequest, quoted
from triptych_llm.structured_output.calls import CallFormat
from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.constraint import WHITESPACE_PARAM, JsonOptions, Rule, Suspect
from triptych_llm.structured_output.lark import (
    COMPACT,
    INDENTED,
    ON_ONE_LINE,
    Tags,
    error_of,
    json_rule,
    without_token_ids,
)
from triptych_llm.structured_output.regex_lexeme import as_lexeme, lexeme_problem
from triptych_llm.structured_output.schema import reader
from triptych_llm.structured_output.schema.diagnosis import diagnose, pattern_problem
from triptych_llm.structured_output.schema.node import Json, Node, SchemaError, shortened
from triptych_llm.structured_output.schema.writer import WrittenSchema

_MANY = 32  # Entries or characters, from which a keyword other than a pattern is a suspect.
_MAX_SUSPECTS = 64
_SUSPECT_NAMES = {
    **{keyword: f"`{keyword}`" for keyword in ("patternProperties", "properties", "enum", "const")},
    "anyOf": "`anyOf` or `oneOf`",
}
_PROPERTY = re.compile(r"/properties/([^/]*)")
_JSON_SPACE = r"[ \t\n\r]"


def value_rule(document: Json, options: JsonOptions, param: str) -> Rule:
    """For an answer, or a part of one."""
    spacing: Json = INDENTED
    if options.disable_any_whitespace:
        spacing = COMPACT
    elif options.whitespace_pattern is not None:
        spacing = {"whitespace_pattern": _checked_whitespace(options.whitespace_pattern)}
    root = reader.read(document, closes_objects=options.disable_additional_properties)
    schema, suspects = _checked(root, spacing, param)
    return Rule(json_rule(schema, spacing), suspects)


def arguments_rule(document: Json, form: CallFormat, tags: Tags, param: str) -> Rule:
    """Arguments are an object. A tool that declares none, and does not say that it takes others, gets none."""
    root = reader.read(document)
    is_silent = all(key == "type" or (key in ("properties", "required") and not value) for key, value in root.items())
    closed = {"additionalProperties": False} if is_silent else {}
    schema, suspects = _checked(Node(root.place, root | {"type": ["object"]} | closed), ON_ONE_LINE, param)
    body = form.arguments_rule(schema, ParameterTypes.of(document), tags)
    if body != json_rule(schema, ON_ONE_LINE) and (error := error_of(without_token_ids(body))):
        raise SchemaError(f"In this model's markup for calls, the schema {pattern_problem(error)}.")
    return Rule(body, suspects)


@functools.cache  # A grammar may have many schemas.
def _checked_whitespace(pattern: str) -> str:
    r"""The pattern, with `\s` narrowed to what JSON allows."""
    narrowed = pattern.replace(r"\s", _JSON_SPACE)
    lexeme = as_lexeme(narrowed, use_ascii="")
    problem = lexeme_problem(pattern, lexeme)
    if not problem and "NoExtension" not in error_of(f"OTHER\nOTHER: {lexeme} & ~/{_JSON_SPACE}*/"):
        problem = "must match only spaces, tabs and line breaks"
    if problem:
        raise InvalidRequest(f"The `whitespace_pattern` {quoted(pattern)} {problem}.", WHITESPACE_PARAM)
    return narrowed


def _checked(root: Node, spacing: Json, param: str) -> tuple[Json, tuple[Suspect, ...]]:
    """The schema as llguidance takes it."""
    schema = WrittenSchema(root)

    def check(keywords: Json) -> str:
        return error_of(json_rule(keywords, spacing))

    whole = schema.whole(schema.root)
    if error := check(whole):
        raise diagnose(schema, error, check)
    by_size = sorted(_suspects(schema, param), reverse=True)[:_MAX_SUSPECTS]
    return whole, tuple(suspect for _, suspect in by_size)


def _suspects(schema: WrittenSchema, param: str) -> Iterator[tuple[int, Suspect]]:
    """Each with its size."""
    for keywords, place in schema.parts:
        for keyword in keywords.keys() & {"pattern", *_SUSPECT_NAMES}:
            value = keywords[keyword]
            size = len(value) if isinstance(value, str | list | dict) else 0
            if size >= _MANY or (size and keyword.startswith("pattern")):
                name = f"the pattern {quoted(value)}" if keyword == "pattern" else _SUSPECT_NAMES[keyword]
                yield size, Suspect(f"{name} at {shortened(place)}", tuple(_PROPERTY.findall(place)[-1:]), param)
