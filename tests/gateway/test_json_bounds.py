"""The limits on a JSON body's values, however the body is cut into pieces."""

import pytest

from triptych_common.errors import TooLarge
from triptych_gateway.middleware import json_bounds


def is_taken(*pieces):
    bounds = json_bounds.JsonBounds()
    try:
        for piece in pieces:
            bounds.feed(piece)
    except TooLarge:
        return False
    return True


@pytest.mark.parametrize(("limit", "least"), [("_MAX_VALUES", 5), ("_MAX_CONTAINERS", 3), ("_MAX_DIGITS", 4)])
def test_only_what_is_outside_strings_counts(monkeypatch, limit, least):
    text = rb'{"a,[1": ["\\", "\",{2", "\\\",\u0033", [10.5]], "\\\\": 7}'
    cuts = [(text[:i], b"", text[i:]) for i in range(len(text))] + [[bytes([byte]) for byte in text]]
    for value, expected in ((least, True), (least - 1, False)):
        monkeypatch.setattr(json_bounds, limit, value)
        assert {is_taken(*pieces) for pieces in cuts} == {expected}


def test_the_limits():
    assert is_taken(b"[" + b"151643," * 499_999 + b"1]")
    assert not is_taken(b"[" + b"0," * 500_000 + b"1]")
    assert not is_taken(b"[" * 100_001)
    assert not is_taken(b'""' * 1_200_000)
    assert not is_taken(*[b"9" * 4000 + b","] * 2501)
