"""Spells a graph of nodes in the keywords that llguidance implements."""

from typing import Any, NamedTuple

from triptych_llm.structured_output.schema import numbers, patterns
from triptych_llm.structured_output.schema.equivalents import EQUIVALENTS, FORMATS, exactly_one_key, format_pattern
from triptych_llm.structured_output.schema.node import Json, Node, Schema, SchemaError
from triptych_llm.structured_output.schema.overlap import Overlaps

_UNREACHABLE_COUNT = 2**31 - 1  # No answer is as long. Generators write it for "no limit".
_DEFINITIONS = "#/$defs/"


class Part(NamedTuple):
    """A subschema as it was written out, and where the caller has it."""

    keywords: Json
    place: str


class WrittenSchema:
    """A schema for llguidance. Every reference in it points to one of `definitions`."""

    def __init__(self, root: Node) -> None:
        self.definitions: dict[str, Json | bool] = {}
        self.parts: list[Part] = []  # Each comes after those within it.
        self._overlaps = Overlaps()
        self._names: dict[tuple[int, str | None], str] = {}
        self._unwritten: list[tuple[str, Schema, str | None]] = []
        self.root = self._write_node(root)
        for name, schema, required in self._unwritten:  # It grows meanwhile.
            self.definitions[name] = self._write(schema, required)

    def whole(self, keywords: Json) -> Json:
        """The root or another part, with what it may refer to."""
        return keywords | {"$defs": self.definitions}

    def target(self, keywords: Json) -> Json | bool:
        """What a part's `$ref` points to."""
        return self.definitions[keywords["$ref"].removeprefix(_DEFINITIONS)]

    def _write(self, schema: Schema, required: str | None = None) -> Json | bool:
        """`required` is a key that objects must have besides."""
        if isinstance(schema, bool):
            return schema
        if required and schema.keys() == {"$ref"}:  # llguidance takes no keyword beside a circular reference.
            return {"$ref": self._reference(schema["$ref"], required)}
        if required:
            schema = Node(schema.place, schema | {"required": [*schema.get("required", ()), required]})
        return self._write_node(schema)

    def _write_node(self, node: Node) -> Json:
        result: Json = {}
        conditions: list[Json | bool] = []  # They come last, and so leave the order of the properties alone.
        for keyword, value in node.items():
            if keyword in EQUIVALENTS:
                if (equivalent := EQUIVALENTS[keyword](node, keyword)) is None:
                    raise SchemaError.at(node.place, keyword, "cannot be enforced")
                conditions += [] if equivalent is True else [self._write(equivalent)]
            elif keyword == "oneOf":
                result |= self._one_of(node)
            elif keyword == "pattern":
                first, *others = patterns.without_lookaheads(_checked(value, node, keyword))
                result[keyword] = first
                conditions += [self._write(Node(node.place, {keyword: other})) for other in others]
            elif keyword == "format" and (pattern := format_pattern(value)):
                conditions.append({"pattern": pattern})
            elif keyword not in numbers.BOUNDS and not _says_nothing(node, keyword):
                result[keyword] = self._value(node, keyword, value)
        result |= numbers.bounds(node)
        if conditions:
            result["allOf"] = [*result.get("allOf", ()), *conditions]
        self.parts.append(Part(result, node.place))
        return result

    def _value(self, node: Node, keyword: str, value: Any) -> Any:
        match keyword:
            case "$ref":
                return self._reference(value)
            case "items" | "additionalProperties":
                return self._write(value)
            case "allOf" | "anyOf" | "prefixItems":
                return [self._write(each) for each in value]
            case "properties":
                return {name: self._write(each) for name, each in value.items()}
            case "patternProperties":
                return {_checked(pattern, node, keyword): self._write(each) for pattern, each in value.items()}
            case "const" | "enum" if not numbers.is_exact(value):
                raise SchemaError.at(node.place, keyword, "has an integer that is too large to be enforced exactly")
        return value

    def _one_of(self, node: Node) -> Json:
        """An `anyOf` if the branches cannot overlap. Otherwise llguidance tries to prove that, or refuses."""
        branches = node["oneOf"]
        if "anyOf" not in node:
            if self._overlaps.are_disjoint(branches, node.get("required", ())):
                return {"anyOf": [self._write(each) for each in branches]}
            if (key := node.get("discriminator")) and self._overlaps.are_disjoint(branches, [key]):
                return {"anyOf": [self._write(each, key) for each in branches]}
            if exclusive := exactly_one_key(node):
                return {"anyOf": [self._write(each) for each in exclusive]}
        return {"oneOf": [self._write(each) for each in branches]}

    def _reference(self, target: Schema, required: str | None = None) -> str:
        key = id(target), required
        if key not in self._names:
            self._names[key] = str(len(self._names))
            self._unwritten.append((self._names[key], target, required))
        return _DEFINITIONS + self._names[key]


def _checked(pattern: str, node: Node, keyword: str) -> str:
    if problem := patterns.size_problem(pattern):
        raise SchemaError.at(node.place, keyword, problem)
    return pattern


def _says_nothing(node: Node, keyword: str) -> bool:
    """Whether a keyword that llguidance knows, but may refuse, can be left out."""
    value = node[keyword]
    match keyword:
        case "format":
            return value not in FORMATS
        case "maxLength" | "maxItems":
            return value >= _UNREACHABLE_COUNT
        case "maxProperties":
            is_closed = node.get("additionalProperties") is False and not node.get("patternProperties")
            return value >= (len(node.get("properties", ())) if is_closed else _UNREACHABLE_COUNT)
        case "type":
            return isinstance(target := node.get("$ref"), Node) and target.get("type") == value
    return False
