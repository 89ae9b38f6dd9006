"""Brings a number's bounds into the range in which llguidance is exact. A bound only ever moves inwards."""

import math
from typing import Any, NamedTuple

from triptych_llm.structured_output.schema.node import Json, Node, SchemaError

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

_LARGEST = 92 * 10**17  # llguidance reads a bound as a double, and counts its whole part in 64 bits.
_OPEN_ENDED_BELOW = 10**18  # From here on, it needs the other bound too.
_WHOLE_BELOW = 2**53  # From here on, doubles skip integers.
_SMALLEST = 1e-30  # It spells out every digit.


class _Bound(NamedTuple):
    """A lower bound. An upper one is a lower bound of the negated number."""

    value: float
    is_exclusive: bool = False


def bounds(node: Node) -> Json:
    """The node's bounds, as keywords."""
    lower = _own_bound(node, "minimum", "exclusiveMinimum", sign=1)
    upper = _own_bound(node, "maximum", "exclusiveMaximum", sign=-1)
    result = {}
    if bound := _beside(lower, upper):
        result["exclusiveMinimum" if bound.is_exclusive else "minimum"] = bound.value
    if bound := _beside(upper, lower):
        result["exclusiveMaximum" if bound.is_exclusive else "maximum"] = -bound.value
    return result


def _own_bound(node: Node, keyword: str, exclusive_keyword: str, sign: int) -> _Bound | None:
    given = [(sign * node[each], each == exclusive_keyword) for each in (keyword, exclusive_keyword) if each in node]
    if not given:
        return None
    value, is_exclusive = max(given)
    if value >= _LARGEST:
        problem = f"allows only numbers beyond ±{_LARGEST:.1e}, which cannot be enforced"
        raise SchemaError.at(node.place, exclusive_keyword if is_exclusive else keyword, problem)
    if value < -_LARGEST:
        return _Bound(-_LARGEST)
    if abs(value) >= _WHOLE_BELOW:
        return _just_above(value)
    if 0 < abs(value) < _SMALLEST:
        return _Bound(_SMALLEST if value > 0 else 0)
    return _Bound(value, is_exclusive)


def _beside(bound: _Bound | None, opposite: _Bound | None) -> _Bound | None:
    """The bound as llguidance needs it, given the other end of the range."""
    if opposite is None:
        return bound
    if bound is None:
        return _Bound(-_LARGEST) if opposite.value >= _OPEN_ENDED_BELOW else None
    # In a range shorter than 1, it would let a whole number through as its own exclusive bound.
    if bound.is_exclusive and bound.value % 1 == 0 and -opposite.value < bound.value + 1:
        return _just_above(bound.value)
    return bound


def _just_above(value: float) -> _Bound:
    """Far enough that it stays above, although llguidance may misread a double's last bit."""
    return _Bound(value + max(4 * math.ulp(value), _SMALLEST))


def is_exact(value: Any) -> bool:
    """Whether llguidance would write this value of an `enum` or a `const` without rounding an integer in it."""
    if isinstance(value, dict | list):
        return all(map(is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or (abs(value) < 2**63 and float(value) == value)
