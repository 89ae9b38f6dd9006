"""Proves that no value matches two branches of a `oneOf`, which makes it the same as an `anyOf`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from triptych_llm.structured_output.schema.node import TYPES, Schema

_MAX_DEPTH = 6  # Of references and combinators, and again of properties.
_MAX_SHAPES = 1024
_TYPE_OF = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}


@dataclass(frozen=True)
class _Shape:
    """Some of what is true of a set of values. The default says nothing."""

    types: frozenset[str] = frozenset(TYPES) - {"integer"}  # Integers count as numbers.
    values: frozenset[tuple[str, Any]] | None = None  # With their types, because True == 1.
    required: frozenset[str] = frozenset()
    properties: dict[str, Schema] = field(default_factory=dict)
    only_keys: frozenset[str] | None = None

    def __and__(self, other: "_Shape") -> "_Shape":
        return _Shape(
            self.types & other.types,
            _common(self.values, other.values),
            self.required | other.required,
            other.properties | self.properties,
            _common(self.only_keys, other.only_keys),
        )

    def schema_of(self, key: str) -> Schema:
        return self.properties.get(key, True) if self.only_keys is None or key in self.only_keys else False


def _common(first: frozenset[Any] | None, second: frozenset[Any] | None) -> frozenset[Any] | None:
    return second if first is None else first if second is None else first & second


def _shape_of_values(values: Sequence[Any]) -> _Shape:
    typed = [(_TYPE_OF.get(type(value), "object"), value) for value in values]
    types = frozenset(name for name, _ in typed)
    return _Shape(types, frozenset(typed) if types.isdisjoint(("array", "object")) else None)


class Overlaps:
    """Answers for the nodes of one graph. It errs only towards "they may overlap"."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[Schema, list[_Shape]]] = {}  # It keeps alive what it has the id of.

    def are_disjoint(self, branches: Sequence[Schema], required: Sequence[str] = ()) -> bool:
        """Whether no value matches two branches, among those that have the `required` keys."""
        given = _Shape(required=frozenset(required))
        shapes = [[shape & given for shape in self._shapes(branch)] for branch in branches]
        if all(shape.values is not None for shape in itertools.chain(*shapes)):  # A list of titled values may be long.
            values = [value for each in shapes for value in {v for shape in each for v in shape.values or ()}]
            return len(values) == len(set(values))
        return all(self._apart(first, second, _MAX_DEPTH) for first, second in itertools.combinations(shapes, 2))

    def _apart(self, firsts: Sequence[_Shape], seconds: Sequence[_Shape], depth: int) -> bool:
        return all(self._shapes_apart(first, second, depth) for first in firsts for second in seconds)

    def _shapes_apart(self, first: _Shape, second: _Shape, depth: int) -> bool:
        types = first.types & second.types
        if not types or _common(first.values, second.values) == frozenset():
            return True
        if types != {"object"} or not depth:
            return False
        keys = sorted(first.required | second.required)
        pairs = [(self._shapes(first.schema_of(key)), self._shapes(second.schema_of(key))) for key in keys]
        return any(self._apart(*pair, deeper) for deeper in sorted({0, depth - 1}) for pair in pairs)

    def _shapes(self, schema: Schema, depth: int = _MAX_DEPTH) -> list[_Shape]:
        """Every value that matches has one of these shapes."""
        key = id(schema), depth
        if key not in self._known:
            self._known[key] = schema, self._new_shapes(schema, depth)
        return self._known[key][1]

    def _new_shapes(self, schema: Schema, depth: int) -> list[_Shape]:
        if isinstance(schema, bool) or not depth:
            return [] if schema is False else [_Shape()]
        properties = schema.get("properties", {})
        is_closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
        own = _Shape(
            frozenset("number" if name == "integer" else name for name in schema.get("type", TYPES)),
            required=frozenset(schema.get("required", ())),
            properties=properties,
            only_keys=frozenset(properties) if is_closed else None,
        )
        if "enum" in schema:
            own &= _shape_of_values(schema["enum"])
        if "const" in schema:
            own &= _shape_of_values([schema["const"]])
        choices = [[each] for each in (schema.get("$ref", True), *schema.get("allOf", ()))]
        choices += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        shapes = [own]
        for branches in choices:
            options = [shape for branch in branches for shape in self._shapes(branch, depth - 1)]
            if len(shapes) * len(options) <= _MAX_SHAPES:
                shapes = [shape & option for shape in shapes for option in options]
        return shapes
