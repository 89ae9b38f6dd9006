"""Schemas as generators write them. jsonschema is the oracle for every value that a grammar allows."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import sys
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from support.grammars import matcher_of, random_values, takes
from triptych_common.errors import InvalidRequest

STRING, NUMBER, INTEGER, NULL = ({"type": name} for name in ("string", "number", "integer", "null"))
UUID4 = "123e4567-e89b-42d3-a456-426614174000"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def keyed(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER, **more}


class Size(enum.StrEnum):
    SMALL = "a"
    LARGE = "b"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")] = Leaf()


def check(schema, good, bad=(), oracle=None):
    matcher = matcher_of(schema)
    assert [value for value in good if not takes(matcher, value)] == []
    assert [value for value in bad if takes(matcher, value)] == []
    validator = jsonschema.validators.validator_for(oracle or schema)(oracle or schema)
    for value in random_values(matcher, np.random.default_rng(0), count=8, max_bytes=60):
        validator.validate(value)


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (pydantic.UUID4, [UUID4], ["a", UUID4.replace("-4", "-1")]),
        (pathlib.Path, ["/a"], [1]),
        (pydantic.SecretStr, ["a"], []),
        (bytes, ["a"], []),
        (ipaddress.IPv4Network, ["10.0.0.0/8"], []),
        (datetime.date, ["2024-01-31"], ["2024-13-01"]),
        (decimal.Decimal, [1.5, "1.5"], []),
        (dict[Size, int], [{}, {"a": 1, "b": 2}], [{"c": 1}]),
        (dict[uuid.UUID, int], [{UUID4: 1}], [{"a": 1}]),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], [{"ab": 1}], [{"abc": 1}]),
        (Branch, [{"child": {"kind": "branch", "child": {"kind": "leaf"}}}], [{"child": {}}]),
    ],
)
def test_pydantics_schemas(annotation, good, bad):
    check(pydantic.TypeAdapter(annotation).json_schema(), good, bad)


CASES = {
    "Zod's record": (keyed(STRING), [{"any": 1}], [{"any": "a"}]),
    "a record of some keys": (keyed({"enum": ["a", "b"]}, required=["a"]), [{"a": 1, "b": 2}], [{"a": 1, "c": 2}]),
    "a record of matching keys": (keyed(STRING | {"pattern": "^[a-c]+$"}), [{"ab": 1}], [{"d": 1}]),
    "a property that its name rules out": (keyed({"minLength": 2}, properties={"a": {}}), [{"ab": 1}], [{"a": 1}]),
    "Zod 3's optional": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [None]),
    "Zod 4's own format": (STRING | {"format": "nanoid", "pattern": "^[a-c]{3}$"}, ["abc"], ["ab"]),
    "Zod's email": (STRING | {"format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
    "a decimal": (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5"], ["", "-."]),
    "a password": (STRING | {"pattern": r"^(?=.*[a-z])(?=.*\d)(?!.*\s).{3,6}$"}, ["1a!"], ["abc", "123", "a 1"]),
    "int64": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [0, -9 * 10**18, 9 * 10**18], [2**63]),
    "uint64": (INTEGER | {"format": "uint64", "minimum": 0.0, "maximum": 2**64 - 1}, [0, 2**62], [-1, 2**64]),
    "safe integers": (INTEGER | {"maximum": 2**53 - 1}, [2**53 - 1], [2**53]),
    "a bound between doubles": (INTEGER | {"exclusiveMinimum": 2**60 + 1}, [2**61], [2**60, 2**60 + 1]),
    "doubles": (NUMBER | {"minimum": -sys.float_info.max, "maximum": sys.float_info.max}, [-1.5, 0, 10**15], []),
    "Java's least double": (NUMBER | {"minimum": 5e-324}, [0.001, 7], [0]),
    "a short open range": (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5}, [0.25, 0.5], [0, 0.6]),
    "and its mirror": (NUMBER | {"minimum": -1.5, "exclusiveMaximum": -1}, [-1.25], [-1]),
    "no limit, in numbers": (
        {"maxLength": 2**63 - 1, "maxItems": 2**31 - 1, "maxProperties": 2**31 - 1, "properties": {"a": {}}},
        ["a", [1], {"a": 1}],
        [],
    ),
    "counts as doubles": (STRING | {"minLength": 1.0, "maxLength": 2.0}, ["ab"], ["", "abc"]),
    "items that need not differ": ({"type": "array", "items": NULL, "uniqueItems": False}, [[None, None]], []),
    "one item": ({"type": "array", "uniqueItems": True, "maxItems": 1}, [[1]], [[1, 2]]),
    "a keyword for another type": (STRING | {"uniqueItems": True, "propertyNames": False}, ["a"], []),
    "halves of conditions": ({"if": STRING, "contains": NULL, "minContains": 0, "dependentRequired": {}}, [[1]], []),
    "annotations": (NULL | {"deprecated": True, "contentSchema": {"not": STRING}, "x-go-type": "a"}, [None], []),
    "keywords as names and values": (
        record(format={"const": {"not": 1, "$ref": "a"}}, default=NULL),
        [{"format": {"not": 1, "$ref": "a"}, "default": None}],
        [],
    ),
    "not null": ({"not": NULL}, [1, "a"], [None]),
    "TypeBox's intersection": (
        {"allOf": [{"properties": {"a": NULL}}, {"properties": {"b": NULL}}], "unevaluatedProperties": False},
        [{"a": None, "b": None}],
        [{"c": None}],
    ),
    "a closed tuple": ({"prefixItems": [NULL], "unevaluatedItems": False}, [[None]], [[None, 1]]),
    "titled numbers": ({"oneOf": [{"const": 1, "title": "one"}, {"const": 2}, {"const": True}]}, [1, 2, True], [3]),
    "Rust's enum": (
        {"oneOf": [{"enum": ["a"]}, {"$ref": "#/$defs/b"}, record(c=NULL)], "$defs": {"b": record(b=NULL)}},
        ["a", {"b": None}, {"c": None}],
        [{}],
    ),
    "exactly one key": (
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "a type beside a circular reference": (
        {"type": "object", "properties": {"a": {"type": "object", "$ref": "#", "x-order": 1}}},
        [{"a": {"a": {}}}],
        [{"a": 1}],
    ),
    "ids and anchors": (
        record(a={"$ref": "A"}, b={"$ref": "#b"}, c={"$ref": "#/$defs/Map%3Ca~1b%3E"})
        | {"$id": "https://example.com/root"}
        | {"$defs": {"a": NULL | {"$id": "A"}, "b": {"$anchor": "b", "const": 1}, "Map<a/b>": {"const": 2}}},
        [{"a": None, "b": 1, "c": 2}],
        [],
    ),
    "a definition that nothing uses": (NULL | {"$defs": {"a": {"uniqueItems": True}}}, [None], []),
    "draft 4": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "type": "array", "additionalItems": False}
        | {"items": [INTEGER | {"minimum": 0, "exclusiveMinimum": True}]},
        [[1]],
        [[0], [1, 1]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_is_taken_and_kept(name):
    check(*CASES[name])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"type": "object", "properties": None, "required": None, "enum": None}, {"type": "object"}),
        ({"type": "object", "properties": []}, {"type": "object"}),
        ({"type": "OBJECT", "properties": {"a": {"type": "INTEGER", "required": True}}}, {"required": ["a"]}),
    ],
)
def test_what_is_no_valid_schema_but_means_only_one_thing(written, meant):
    check(written, [{"a": 1}], [1], oracle=meant)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"uniqueItems": True}, "`uniqueItems`"),
        ({"not": {"const": 1}}, "`not`"),
        ({"not": INTEGER}, "`not`"),
        ({"if": STRING, "then": {"minLength": 1}}, "`if`"),
        ({"contains": NULL}, "`contains`"),
        ({"dependentRequired": {"a": ["b"]}}, "`dependentRequired`"),
        ({"dependencies": {"a": {"required": ["b"]}}}, "`dependencies`"),
        (keyed({"pattern": "a", "maxLength": 3}), "`propertyNames`"),
        ({"anyOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, "`unevaluatedProperties`"),
        ({"$dynamicRef": "#a"}, "`$dynamicRef`"),
        ({"oneOf": [INTEGER, NUMBER]}, "`oneOf`"),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "`oneOf`"),
        ({"properties": {"a": {}, "b": {}}, "minProperties": 1}, "`minProperties`"),
        ({"patternProperties": {"a": {}, "b": {}}}, "`patternProperties`"),
        ({"multipleOf": 1e-320}, "`multipleOf`"),
        ({"minimum": 1e30}, "`minimum`"),
        ({"const": 2**53 + 1}, "`const`"),
        ({"minLength": "1"}, "`minLength`"),
        ({"type": "str"}, "'str'"),
        ({"$ref": "#/components/Pet"}, "'#/components/Pet'"),
        ({"pattern": "(a"}, "'(a'"),
        ({"pattern": "^(?=a)b|c"}, "look-around"),
        ({"pattern": ".?" * 1001}, "1000 optional parts"),
        (INTEGER | {"minimum": 5, "maximum": 3}, "minimum (5)"),
        (STRING | {"pattern": "^a$", "minLength": 3}, "`pattern`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause_and_its_place_and_nothing_else(schema, cause):
    fine = {"oneOf": [NULL, STRING | {"pattern": "a"}], "title": "secret"}
    with pytest.raises(InvalidRequest) as caught:
        matcher_of(record(fine=fine, pet={"$ref": "#/$defs/Pet"}) | {"$defs": {"Pet": record(tags=schema)}})
    message = caught.value.message
    assert cause in message and "at #/$defs/Pet/properties/tags" in message
    assert len(message) < 200 and not any(word in message for word in ("secret", "%json", "guidance", "Regex", "\n"))


@pytest.mark.parametrize(
    ("parameters", "takes_more"),
    [
        ({}, False),
        ({"type": "object"}, False),
        ({"title": "Args", "type": "object", "properties": {}, "required": []}, False),
        ({"type": "object", "properties": None}, False),
        ({"type": "object", "properties": {}, "additionalProperties": True}, True),
    ],
)
def test_a_tool_without_parameters_gets_no_arguments(parameters, takes_more):
    matcher = matcher_of(parameters, "arguments")
    assert takes(matcher, {}) and takes(matcher, {"a": 1}) == takes_more
