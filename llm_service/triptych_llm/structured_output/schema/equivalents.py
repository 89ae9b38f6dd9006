"""Restates keywords that llguidance lacks, where they rule out nothing or can be said with others."""

import re
from collections.abc import Callable

from triptych_llm.structured_output.schema.node import TYPES, Node, Schema, allows_anything

# These apply schemas to the same value: the first only in some cases, and the others always.
_CONDITIONAL = {"anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}
_IN_PLACE = _CONDITIONAL | {"$ref", "allOf"}
_UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-V[0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"  # V: its version.
_VERSIONED_UUID = re.compile("uuid([1-8])")

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"((000[1-9]|00[1-9][0-9]|0[1-9][0-9]{{2}}|[1-9][0-9]{{3}})-({_DAY})|({_LEAP_YEAR})-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_CLOCK_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_URI_CHAR = r"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_URI_PATH = rf"\/\/({_LABEL}(\.{_LABEL})*(:[0-9]+)?)?(\/{_URI_CHAR}*)*|\/?({_URI_CHAR}+(\/{_URI_CHAR}*)*)?"
_SHORT_IPV6 = "|".join(
    (f"({_GROUP}:){{{before}}}" if before else ":") + f"((:{_GROUP}){{1,{7 - before}}}|:)" for before in range(7)
)

# Those that llguidance has built in for JSON. Each has a pattern for a string that stands outside JSON.
FORMATS = {
    "date-time": f"{_DATE}T{_TIME}",
    "date": _DATE,
    "time": _TIME,
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK_SPAN})?|{_CLOCK_SPAN}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"({_GROUP}:){{7}}({_GROUP}|:)|{_SHORT_IPV6}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:({_URI_PATH})(\?({_URI_CHAR}|[\/?])*)?(#({_URI_CHAR}|[\/?])*)?",
}


def format_pattern(name: str) -> str | None:
    """The pattern of a format that is not built in. Any other is only an annotation."""
    return _UUID.replace("V", found[1]) if (found := _VERSIONED_UUID.fullmatch(name)) else None


def exactly_one_key(node: Node) -> list[Schema] | None:
    """Branches that cannot overlap, for a `oneOf` that only asks for exactly one of some keys."""
    branches = node["oneOf"]
    if not all(isinstance(each, Node) and each.keys() == {"required"} for each in branches):
        return None
    keys = [each["required"][0] for each in branches if len(each["required"]) == 1]
    if len(set(keys)) < len(branches):
        return None
    return [
        Node(node.place, {"type": ["object"], "required": [key], "properties": {each: each == key for each in keys}})
        for key in keys
    ]


def _not(node: Node, keyword: str) -> Schema | None:
    negated = node[keyword]
    if isinstance(negated, bool) or not negated:
        return negated is False
    if negated.keys() == {"not"}:
        return negated["not"]
    if negated.keys() == {"required"} and len(negated["required"]) == 1:
        return Node(node.place, {"type": ["object"], "properties": {negated["required"][0]: False}})
    if negated.keys() != {"type"}:
        return None
    excluded = {*negated["type"], "integer"} if "number" in negated["type"] else set(negated["type"])
    types = [name for name in node.get("type", TYPES) if name not in excluded]
    if "integer" in excluded and "number" in types:
        return None
    return Node(node.place, {"type": types}) if types else False


def _if(node: Node, keyword: str) -> Schema | None:
    return True if all(allows_anything(node.get(each, True)) for each in ("then", "else")) else None


def _unique_items(node: Node, keyword: str) -> Schema | None:
    return True if not node[keyword] or node.get("maxItems", 2) <= 1 else None


def _contains(node: Node, keyword: str) -> Schema | None:
    return True if node.get("minContains") == 0 and "maxContains" not in node else None


def _dependencies(node: Node, keyword: str) -> Schema | None:
    required = node.get("required", ())
    for needed in node[keyword].values():
        if not (all(key in required for key in needed) if isinstance(needed, list) else allows_anything(needed)):
            return None
    return True


def _unevaluated_items(node: Node, keyword: str) -> Schema | None:
    if allows_anything(node[keyword]) or "items" in node:
        return True
    if not node.keys().isdisjoint(_IN_PLACE):
        return None
    return Node(node.place, {"prefixItems": [True] * len(node.get("prefixItems", ())), "items": node[keyword]})


def _unevaluated_properties(node: Node, keyword: str) -> Schema | None:
    parts = _conjuncts(node)
    if allows_anything(node[keyword]) or any("additionalProperties" in part for part in parts):
        return True
    if any(keyword in part for part in parts[1:]):  # That one leaves nothing unevaluated.
        return True
    if any(part.keys() & _CONDITIONAL for part in parts):
        return None
    evaluated = {
        each: {name: True for part in parts for name in part.get(each, ())}
        for each in ("properties", "patternProperties")
    }
    return Node(node.place, evaluated | {"additionalProperties": node[keyword]})


def _property_names(node: Node, keyword: str) -> Schema | None:
    def only(**keywords: dict[str, bool]) -> Node:
        return Node(node.place, keywords | {"additionalProperties": False})

    if isinstance(names := node[keyword], bool):
        return names or only()
    parts = _conjuncts(names)
    if any(part.get("$ref") is False or False in part.get("allOf", ()) for part in parts):
        return only()
    if any("string" not in part.get("type", TYPES) for part in parts):
        return only()
    rules = [(key, value) for part in parts for key, value in part.items() if key not in ("type", "$ref", "allOf")]
    said = dict(rules)
    if len(said) < len(rules):
        return None
    form = said.pop("format", None)
    if not said:
        return only(patternProperties={_UUID.replace("V", "[1-8]"): True}) if form == "uuid" else True
    if said.keys() in ({"enum"}, {"const"}):
        return only(properties={key: True for key in said.get("enum", [said.get("const")]) if isinstance(key, str)})
    if said.keys() == {"pattern"}:
        return only(patternProperties={said["pattern"]: True})
    if said.keys() <= {"minLength", "maxLength"}:
        return only(patternProperties={f"^(?s:.){{{said.get('minLength', 0)},{said.get('maxLength', '')}}}$": True})
    return None


def _conjuncts(node: Node) -> list[Node]:
    """The node, and then all that it applies to the same value without a choice."""
    found = [node]
    seen = {id(node)}
    for part in found:
        for inner in (part.get("$ref"), *part.get("allOf", ())):
            if isinstance(inner, Node) and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def _nothing(node: Node, keyword: str) -> Schema:
    """For a keyword that only says more about another."""
    return True


# Each gives a schema that can stand for the keyword, or None if there is none.
EQUIVALENTS: dict[str, Callable[[Node, str], Schema | None]] = {
    "not": _not,
    "if": _if,
    "uniqueItems": _unique_items,
    "contains": _contains,
    "unevaluatedItems": _unevaluated_items,
    "unevaluatedProperties": _unevaluated_properties,
    "propertyNames": _property_names,
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _dependencies),
    **dict.fromkeys(("then", "else", "minContains", "maxContains", "discriminator"), _nothing),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), lambda node, keyword: None),
}
