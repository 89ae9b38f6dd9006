"""Finds what a `$ref` points to, within one document."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from triptych_common.errors import quoted
from triptych_llm.structured_output.schema.node import Json, SchemaError

_ROOT_URI = "file:///schema"  # Any will do under which relative ones can be joined.


def place_of(parent: str, key: str | int) -> str:
    return f"{parent}/{str(key).replace('~', '~0').replace('/', '~1')}"


class References:
    """An index of a document's ids and anchors. Nothing is ever fetched."""

    def __init__(self, document: Json) -> None:
        self._id_keyword = "id" if "draft-04" in str(document.get("$schema")) else "$id"
        self._named: dict[tuple[str, str], tuple[Any, str]] = {(_ROOT_URI, ""): (document, "#")}  # By URI and anchor.
        self._bases: dict[int, str] = {}  # By the identity of an object that has a `$ref`.
        self._index(document, "#", _ROOT_URI)

    def follow(self, source: Json, place: str) -> tuple[Any, str]:
        """The value that the `$ref` of `source` points to, and its place."""
        uri, fragment = _join(self._bases[id(source)], source["$ref"])
        try:
            if not fragment.startswith("/"):
                return self._named[uri, fragment]
            value, start = self._named[uri, ""]
            for step in fragment.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                value = value[int(key)] if isinstance(value, list) else value[key]
        except (LookupError, TypeError, ValueError):
            problem = f"points to {quoted(source['$ref'])}, which is not in this schema"
            raise SchemaError.at(place, "$ref", problem) from None
        return value, start + fragment

    def _index(self, value: Json | list[Any], place: str, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get(self._id_keyword), str):
                base, fragment = _join(base, name)
                self._named.setdefault((base, fragment), (value, place))
            for keyword in ("$anchor", "$dynamicAnchor"):
                if isinstance(anchor := value.get(keyword), str):
                    self._named.setdefault((base, anchor), (value, place))
            if "$ref" in value:
                self._bases[id(value)] = base
        for key, inner in _entries(value):
            if isinstance(inner, dict | list):
                self._index(inner, place_of(place, key), base)


def _entries(value: Json | list[Any]) -> Iterator[tuple[str | int, Any]]:
    yield from value.items() if isinstance(value, dict) else enumerate(value)


def _join(base: str, reference: str) -> tuple[str, str]:
    """The URI and the fragment that a reference stands for."""
    uri, _, fragment = reference.partition("#")
    try:
        return urljoin(base, uri), unquote(fragment)
    except ValueError:  # It is no URI, but can still name a schema.
        return uri, unquote(fragment)
