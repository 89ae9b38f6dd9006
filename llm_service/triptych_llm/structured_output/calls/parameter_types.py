"""The JSON types that a tool's parameters may have."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from triptych_llm.structured_output.json_text import MAX_DEPTH
from triptych_llm.structured_output.schema import reader
from triptych_llm.structured_output.schema.node import TYPES, Json, Node, Schema, SchemaError

Types = frozenset[str]  # With "number", it has "integer" too.

ANY_TYPE: Types = frozenset(TYPES)

_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


@dataclass(frozen=True)
class ParameterTypes:
    """For each parameter, at least the types that its schema allows."""

    declared: Mapping[str, Types] = field(default_factory=dict)
    others: Types = ANY_TYPE

    @classmethod
    def of(cls, document: Json) -> "ParameterTypes":
        """A malformed schema says nothing. It is refused only where it is enforced."""
        try:
            root = reader.read(document)
        except SchemaError:
            return cls()
        found = _Reader()
        others = [root.get("additionalProperties", True), *root.get("patternProperties", {}).values()]
        return cls(found.members(root), frozenset().union(*map(found.types, others)))

    def of_key(self, key: str | None) -> Types:
        return self.declared.get(key or "", self.others) or ANY_TYPE


def type_of(value: Any) -> str:
    return _NAMES.get(type(value), "object")


def allowed_types(keywords: Json) -> Types:
    """Those that one schema's own `type`, `enum` and `const` leave."""
    types = frozenset(keywords.get("type", TYPES))
    if "number" in types:
        types |= {"integer"}
    for values in literal_lists(keywords):
        found = set(map(type_of, values))
        types &= found | {"integer"} if "number" in found else found
    return types


def literal_lists(keywords: Json) -> Iterator[list[Any]]:
    if "const" in keywords:
        yield [keywords["const"]]
    if "enum" in keywords:
        yield keywords["enum"]


class _Reader:
    """Follows references and combinations, each only once. Where they go too deep or in a circle, it knows nothing."""

    def __init__(self) -> None:
        self._types: dict[int, Types] = {}  # This and the next are by the identity of a node.
        self._members: dict[int, dict[str, Types]] = {}

    def types(self, schema: Schema, depth: int = 0) -> Types:
        if isinstance(schema, bool) or depth > MAX_DEPTH:
            return frozenset() if schema is False else ANY_TYPE
        if id(schema) not in self._types:
            self._types[id(schema)] = ANY_TYPE
            found = (
                frozenset().union(*(self.types(each, depth + 1) for each in options)) for options in _choices(schema)
            )
            self._types[id(schema)] = allowed_types(schema).intersection(*found)
        return self._types[id(schema)]

    def members(self, schema: Schema, depth: int = 0) -> dict[str, Types]:
        """The types of each key that an object's schema declares."""
        if isinstance(schema, bool) or depth > MAX_DEPTH:
            return {}
        if id(schema) not in self._members:
            self._members[id(schema)] = {}
            members = {key: self.types(each) for key, each in schema.get("properties", {}).items()}
            for options in _choices(schema):
                in_any: dict[str, Types] = defaultdict(frozenset)
                for key, types in (item for each in options for item in self.members(each, depth + 1).items()):
                    in_any[key] |= types
                members |= {key: types & members.get(key, types) for key, types in in_any.items()}
            self._members[id(schema)] = members
        return self._members[id(schema)]


def _choices(node: Node) -> list[list[Schema]]:
    """Lists of other schemas. A value must match one of each list."""
    always = [[each] for each in (node.get("$ref", True), *node.get("allOf", ()))]
    return always + [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]
