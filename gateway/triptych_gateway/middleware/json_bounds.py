"""Limits on the number of values in a JSON body, checked before it is parsed.

A parsed value takes hundreds of bytes, so a limit on the body's size does not bound the memory that it needs.
"""

import re

from triptych_common.errors import TooLarge

_MAX_VALUES = 500_000
_MAX_CONTAINERS = 100_000
_MAX_TOKENS = 3 * _MAX_VALUES + _MAX_CONTAINERS  # A value may bring a key, a string and a comma.
# The closing quote is optional, or an unclosed string would be scanned again from each escaped quote in it.
_TOKENS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(,)|([\[{])', re.DOTALL)

SMALL_BYTES = _MAX_CONTAINERS
"""A body of at most this size cannot exceed the limits, and needs no check."""


def check_structure(body: bytes) -> None:
    """Raises TooLarge if the body has too many values, or too many arrays and objects."""
    if body.count(b",") < _MAX_VALUES and body.count(b"[") + body.count(b"{") <= _MAX_CONTAINERS:
        return
    # The quick count above includes commas and brackets inside strings. This one skips them.
    values = containers = 0
    for tokens, match in enumerate(_TOKENS.finditer(body)):
        values += match.lastindex == 1
        containers += match.lastindex == 2
        if values >= _MAX_VALUES or containers > _MAX_CONTAINERS or tokens > _MAX_TOKENS:
            raise TooLarge(
                f"The JSON may have at most {_MAX_VALUES:,} values, and {_MAX_CONTAINERS:,} arrays and objects."
            )
