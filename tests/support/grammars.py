"""Asks a schema's grammar, over a vocabulary of bytes, what it allows."""

import json

import llguidance
import numpy as np

from triptych_llm.structured_output.constraint import Constraint
from triptych_llm.structured_output.lark import new_matcher
from triptych_llm.structured_output.rules import make_rule

BYTES = llguidance.LLTokenizer("byte")
# A walk prefers what ends a value, and a few characters that schemas in tests tell apart.
_WEIGHTS = np.full(256, 0.02)
_WEIGHTS[list(b'"]},:')] = 12
_WEIGHTS[list(b"0.-")] = 4
_WEIGHTS[list(b"abc123456789@[{tfn")] = 2
_WEIGHTS[[*b"\\ \n", *range(128, 256)]] = 1e-4


def matcher_of(schema, kind="json_schema"):
    return new_matcher(BYTES, f"start: {make_rule(Constraint(kind, (json.dumps(schema),), 'param')).body}")


def takes(matcher, value):
    text, matcher = json.dumps(value, ensure_ascii=False).encode(), matcher.deep_copy()
    return matcher.try_consume_tokens(list(text)) == len(text) and matcher.is_accepting()


def random_values(matcher, rng, count, max_bytes=200):
    """Those of `count` random walks that end in time. `rng` is numpy's."""
    for _ in range(count):
        walker, text = matcher.deep_copy(), bytearray()
        while len(text) < max_bytes:
            weights = _WEIGHTS * (np.frombuffer(walker.compute_logit_bias(), np.uint8)[:256] > 0)
            if walker.is_accepting() and (not weights.any() or rng.random() < 0.4):
                yield json.loads(text)
                break
            assert weights.any(), (text, walker.get_error())
            text.append(int(np.searchsorted(weights.cumsum(), (1 - rng.random()) * weights.cumsum()[-1])))
            walker.consume_token(text[-1])
