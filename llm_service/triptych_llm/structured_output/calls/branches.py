"""A written schema as alternatives that have no references or combinations left at their top."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from triptych_llm.structured_output.calls.parameter_types import ANY_TYPE, Types, allowed_types, literal_lists
from triptych_llm.structured_output.json_text import as_json
from triptych_llm.structured_output.lark import ON_ONE_LINE, error_of, json_rule, matching
from triptych_llm.structured_output.schema import patterns
from triptych_llm.structured_output.schema.node import Json

Schemas = Sequence[Json | bool]  # A value must match all of them.

_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "$defs")


@dataclass(frozen=True)
class Branch:
    """One way to match a schema: by matching all of `parts`."""

    definitions: Json
    parts: tuple[Json, ...] = ()

    @property
    def types(self) -> Types:
        return ANY_TYPE.intersection(*map(allowed_types, self.parts))

    @property
    def has_only_types(self) -> bool:
        return all(part.keys() == {"type"} for part in self.parts)

    def values(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, unit: str) -> tuple[int, int | None]:
        """Such as `minItems` and `maxItems`, for the unit "Items"."""
        return max(self.values(f"min{unit}"), default=0), min(self.values(f"max{unit}"), default=None)

    def literals(self) -> list[Any] | None:
        """All the values that it allows, if it lists them."""
        listed = next((values for part in self.parts for values in literal_lists(part)), None)
        return listed and self.allowed_among(listed)

    def allowed_among(self, values: Sequence[Any]) -> list[Any]:
        texts = matching(json_rule_of([(self, self.types)]) or "", list(map(as_json, values)))
        return [value for value in values if as_json(value) in texts]

    def item_schemas(self, index: int) -> Schemas:
        return [
            part["prefixItems"][index] if index < len(part.get("prefixItems", ())) else part.get("items", True)
            for part in self.parts
        ]

    def keys(self) -> list[str]:
        """Those that it names, in the schema's order."""
        return list(dict.fromkeys(key for keys in self.values("properties") + self.values("required") for key in keys))

    def key_patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for each in self.values("patternProperties") for pattern in each))

    def member_schemas(self, key: str) -> Schemas:
        matched = [each for each in self.key_patterns() if matching(patterns.search_lexeme(each), [key])]
        return [schema for part in self.parts for schema in _member_schemas(part, key, matched)]

    def unnamed_member_schemas(self, pattern: str | None) -> Schemas:
        """For a key that it does not name, and that matches this pattern alone, or none."""
        return [schema for part in self.parts for schema in _member_schemas(part, None, [pattern])]


def branches_of(schemas: Schemas, definitions: Json) -> list[Branch]:
    found = [Branch(definitions)]
    for schema in schemas:
        found = [narrowed for branch in found for narrowed in _narrowed(branch, schema)]
    return [branch for branch in found if branch.types]


def json_rule_of(choices: Sequence[tuple[Branch, Types]]) -> str | None:
    """A rule for the JSON that matches any of the branches, each with only these types. None if nothing does."""
    if not (choices := [(branch, types) for branch, types in choices if types]):
        return None
    schema: Json = {"anyOf": [_as_schema(branch, types) for branch, types in choices]}
    if "$ref" in as_json(schema):
        schema["$defs"] = choices[0][0].definitions
    rule = json_rule(schema, ON_ONE_LINE)
    is_plain = all(branch.has_only_types for branch, _ in choices)
    return rule if is_plain or "Unsatisfiable" not in error_of(rule) else None


def _as_schema(branch: Branch, types: Types) -> Json:
    first, *others = branch.parts or [{}]
    return first | {"type": sorted(types)} | ({"allOf": others} if others else {})


def _narrowed(branch: Branch, schema: Json | bool) -> Iterator[Branch]:
    """The ways to match both. llguidance has proved that the branches of a `oneOf` do not overlap."""
    if isinstance(schema, bool):
        yield from [branch] if schema else []
        return
    own = {keyword: value for keyword, value in schema.items() if keyword not in _COMBINING}
    found = [Branch(branch.definitions, (*branch.parts, own)) if own else branch]
    target = branch.definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else True
    choices = [[each] for each in (target, *schema.get("allOf", ()))]
    for options in choices + [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]:
        found = [narrowed for each in found for option in options for narrowed in _narrowed(each, option)]
    yield from found


def _member_schemas(part: Json, key: str | None, matched: Sequence[str | None]) -> Schemas:
    named = [part["properties"][key]] if key in part.get("properties", ()) else []
    patterned = [schema for pattern, schema in part.get("patternProperties", {}).items() if pattern in matched]
    return named + patterned or [part.get("additionalProperties", True)]
