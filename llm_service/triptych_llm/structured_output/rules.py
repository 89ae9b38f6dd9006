"""Makes a rule of a constraint, and compiles it for a vocabulary of bytes to see that it holds.

This may take long or crash, so only the trial's process does it.
"""

import functools
import json
import re
from collections.abc import Iterator

import llguidance

from triptych_common.errors import InvalidRequest, quoted
from triptych_llm.structured_output.constraint import Constraint, Rule, Suspect
from triptych_llm.structured_output.json_text import read_schema
from triptych_llm.structured_output.lark import INDENTED, ON_ONE_LINE, json_rule, new_matcher
from triptych_llm.structured_output.schema import patterns, reader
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


def make_rule(constraint: Constraint) -> Rule:
    """Raises an InvalidRequest that says what is wrong and where, and quotes no grammar."""
    try:
        if constraint.kind == "regex":
            return _regex_rule(constraint.texts[0], constraint.param)
        if constraint.kind == "one_of":
            return _choice_rule(constraint.texts, constraint.param)
        return _schema_rule(constraint)
    except SchemaError as error:
        raise InvalidRequest(str(error), constraint.param) from None


@functools.cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")


def _error_of(body: str) -> str:
    matcher = new_matcher(_bytes(), f"start: {body}")
    matcher.compute_bitmask()  # It shows a grammar that nothing matches.
    return matcher.get_error()


def _regex_rule(pattern: str, param: str) -> Rule:
    body = f"/{llguidance.regex_to_lark(pattern, use_ascii='dw') or '(?:)'}/"
    problem = patterns.size_problem(pattern)
    if not problem and (error := _error_of(body)):
        problem = pattern_problem(error)
    if problem:
        raise SchemaError(f"The pattern {quoted(pattern)} {problem}.")
    return Rule(body, (Suspect(f"the pattern {quoted(pattern)}", (), param),))


def _choice_rule(texts: tuple[str, ...], param: str) -> Rule:
    body = "ANY\nANY: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    if _error_of(body):
        raise SchemaError("The list of choices is too complex to compile.")
    return Rule(body, (Suspect("the list of choices", (), param),))


def _schema_rule(constraint: Constraint) -> Rule:
    root = reader.read(read_schema(constraint.texts[0], constraint.param))
    are_arguments = constraint.kind == "arguments"
    schema = WrittenSchema(_as_arguments(root) if are_arguments else root)
    spacing = ON_ONE_LINE if are_arguments else INDENTED

    def check(keywords: Json) -> str:
        return _error_of(json_rule(keywords, spacing))

    whole = schema.whole(schema.root)
    if error := check(whole):
        raise diagnose(schema, error, check)
    by_size = sorted(_suspects(schema, constraint.param), reverse=True)[:_MAX_SUSPECTS]
    return Rule(json_rule(whole, spacing), tuple(suspect for _, suspect in by_size))


def _as_arguments(root: Node) -> Node:
    """Arguments are an object. A tool that declares none, and does not say that it takes others, gets none."""
    is_silent = all(key == "type" or (key in ("properties", "required") and not value) for key, value in root.items())
    closed = {"additionalProperties": False} if is_silent else {}
    return Node(root.place, root | {"type": ["object"]} | closed)


def _suspects(schema: WrittenSchema, param: str) -> Iterator[tuple[int, Suspect]]:
    """Each with its size."""
    for keywords, place in schema.parts:
        for keyword in keywords.keys() & {"pattern", *_SUSPECT_NAMES}:
            value = keywords[keyword]
            size = len(value) if isinstance(value, str | list | dict) else 0
            if size >= _MANY or (size and keyword.startswith("pattern")):
                name = f"the pattern {quoted(value)}" if keyword == "pattern" else _SUSPECT_NAMES[keyword]
                yield size, Suspect(f"{name} at {shortened(place)}", tuple(_PROPERTY.findall(place)[-1:]), param)
