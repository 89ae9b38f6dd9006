"""Turns llguidance's complaint about a written schema into one about the caller's keyword and its place.

llguidance names no place, and quotes the grammar. So the parts that could be at fault are compiled one by one.
"""

import itertools
import re
from collections.abc import Callable, Iterator

from triptych_common.errors import quoted
from triptych_llm.structured_output.schema.node import Json, SchemaError, shortened
from triptych_llm.structured_output.schema.writer import Part, WrittenSchema

Check = Callable[[Json], str]  # llguidance's error for a schema, or nothing.

_MAX_ATTEMPTS = 32  # Of those that compile the definitions too.
_UNSATISFIABLE = re.compile(r"Unsatisfiable schema: (.*)")
_REQUIRED = re.compile(r"required property '(.*)' is unsatisfiable")
_IN_DEFINITION = re.compile(r"while processing \S*#/\$defs/(\d+)")
_SYNTAX = re.compile(r"^error: (.*)", re.MULTILINE)
_WITH_OPTIONAL = "cannot be enforced on an object with optional properties"

# A sign in the error, the keywords that can cause it, and what to say of them.
_CAUSES = (
    ("oneOf constraints", ("oneOf",), "has branches that may overlap, which only `anyOf` allows"),
    ("min/maxProperties", ("minProperties", "maxProperties"), _WITH_OPTIONAL),
    ("patternProperty regexes", ("patternProperties",), "has patterns that may match the same key"),
    ("circular references", ("$ref", "allOf", "anyOf", "oneOf"), "is circular and stands beside other keywords"),
    ("'multipleOf'", ("multipleOf",), "has too many digits"),
    ("Unable to determine", ("pattern", "format", "allOf"), "is too complex together with the keywords beside it"),
    ("Failed to generate regex", ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "cannot be enforced"),
)


def pattern_problem(error: str) -> str:
    """What llguidance has against a pattern, as the rest of a sentence about it."""
    if syntax := _SYNTAX.search(error):
        return f"cannot be enforced: {shortened(syntax[1])}"
    if "lookarounds not supported" in error or "invalid anchor" in error:
        return r"cannot be enforced: lookarounds, \b, and anchors within a pattern are not supported"
    return "matches nothing" if "Regex is empty" in error or "NoExtension" in error else "is too complex"


def diagnose(schema: WrittenSchema, error: str, check: Check) -> SchemaError:
    if _UNSATISFIABLE.search(error):
        return _unsatisfiable(schema, error, check)
    for sign, keywords, problem in _CAUSES:
        if sign in error:
            for keyword, part in itertools.islice(_parts_with(schema, keywords), _MAX_ATTEMPTS):
                if sign in check(schema.whole(part.keywords)):
                    return SchemaError.at(part.place, keyword, problem)
            return SchemaError(f"A `{keywords[0]}` {problem}.")
    for keyword, part in _parts_with(schema, ("pattern", "patternProperties")):
        for pattern in [part.keywords[keyword]] if keyword == "pattern" else part.keywords[keyword]:
            if own := check({"type": ["string", "null"], "pattern": pattern}):
                return SchemaError(f"The pattern {quoted(pattern)} at {shortened(part.place)} {pattern_problem(own)}.")
    if "NoExtension" in error:
        return SchemaError("Unsatisfiable schema: no value matches it.")
    return SchemaError("The schema is too complex to compile.")


def _parts_with(schema: WrittenSchema, keywords: tuple[str, ...]) -> Iterator[tuple[str, Part]]:
    """The innermost come first. Definitions are written after what refers to them, so they come before it."""
    end_of_root = next(index for index, part in enumerate(schema.parts) if part.keywords is schema.root) + 1
    for part in schema.parts[end_of_root:] + schema.parts[:end_of_root]:
        yield from ((keyword, part) for keyword in keywords if keyword in part.keywords)


def _unsatisfiable(schema: WrittenSchema, error: str, check: Check) -> SchemaError:
    """Follows required properties down to the one that nothing matches."""
    places = {id(part.keywords): part.place for part in schema.parts}
    definition = _IN_DEFINITION.search(error)
    start = schema.definitions.get(definition[1]) if definition else None
    keywords = start if isinstance(start, dict) else schema.root
    for _ in range(_MAX_ATTEMPTS):
        required = _REQUIRED.search(error)
        if required and required[1] in keywords.get("properties", ()):
            inner = keywords["properties"][required[1]]
        else:
            inner = schema.target(keywords) if "$ref" in keywords else None
        if not isinstance(inner, dict) or not _UNSATISFIABLE.search(inner_error := check(schema.whole(inner))):
            break
        keywords = inner
        error = inner_error
    reason = _UNSATISFIABLE.findall(error)[0]
    if reason.startswith("Regex is empty"):  # It goes on to print its own form of them.
        reason = "no string has its `pattern`, `format`, length and `enum` at once"
    elif "anyOf" in reason:  # It says so of `enum` and `type` too.
        reason = "none of its values, types or branches is possible"
    return SchemaError(f"Unsatisfiable schema at {shortened(places.get(id(keywords), '#'))}: {shortened(reason)}.")
