"""Bounds on a JSON body's structure. Parsed, a value takes hundreds of bytes, so the body's size is no bound."""

import re

from triptych_common.errors import TooLarge

_MAX_VALUES, _MAX_CONTAINERS = 500_000, 100_000
_MAX_TOKENS = 3 * _MAX_VALUES + _MAX_CONTAINERS  # A value may bring a key, a string and a comma.
# The closing quote is optional, or an unclosed string would be scanned again from each escaped quote in it.
_TOKENS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(,)|([\[{])', re.DOTALL)

SMALL_BYTES = _MAX_CONTAINERS
"""A body of this size cannot be over a bound."""


def check_structure(body: bytes) -> None:
    if body.count(b",") < _MAX_VALUES and body.count(b"[") + body.count(b"{") <= _MAX_CONTAINERS:
        return
    values = containers = 0  # Some may be inside strings, so now they are counted properly.
    for tokens, match in enumerate(_TOKENS.finditer(body)):
        values, containers = values + (match.lastindex == 1), containers + (match.lastindex == 2)
        if values >= _MAX_VALUES or containers > _MAX_CONTAINERS or tokens > _MAX_TOKENS:
            raise TooLarge(
                f"The JSON may have at most {_MAX_VALUES:,} values, and {_MAX_CONTAINERS:,} arrays and objects."
            )
