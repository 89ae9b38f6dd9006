"""Reads calls in any markup, and walks their grammars over a vocabulary of bytes."""

import json

import numpy as np

from support.grammars import BYTES
from triptych_llm.request import Message, Request, Tool, Tools
from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.calls.parser import CallParser
from triptych_llm.structured_output.grammar import constraints, grammars
from triptych_llm.structured_output.lark import Tags, new_matcher
from triptych_llm.structured_output.rules import make_rule

# A walk prefers what ends a value, and the characters that make one type look like another.
_WEIGHTS = np.full(BYTES.vocab_size, 0.02)
_WEIGHTS[list(b"abc0123456789-.@[{ntfN ")] = 1
_WEIGHTS[list(b'"]},:<>\n')] = 6
_WEIGHTS[128:256] = 1e-4
_WEIGHTS[256:] = 12


def parsed(form, pieces, schemas):
    """The text, each call's name and arguments, and whether the calls are whole."""
    parser = CallParser(form, {name: ParameterTypes.of(schema) for name, schema in schemas.items()})
    text = ""
    calls = []
    for number, piece in enumerate(pieces, 1):
        more, deltas = parser.add(piece, number == len(pieces))
        text += more
        for delta in deltas:
            assert bool(delta.id) == bool(delta.name) == (delta.index == len(calls))
            calls += [[delta.name, ""]] * bool(delta.id)
            calls[delta.index][1] += delta.arguments
    return text, [tuple(call) for call in calls], parser.has_whole_calls


class CallGrammar:
    """That of one required call to `f`. With `has_tokens`, the vocabulary's special tokens stand for the tags."""

    def __init__(self, form, schema, has_tokens):
        spare = [each for each in range(256, BYTES.vocab_size) if each != BYTES.eos_token]
        tags = Tags(tuple(zip(reversed(form.tags), spare, strict=False)) if has_tokens else ())
        tools = Tools((Tool("f", "", json.dumps(schema), False, "tools[0]"),), "required", single_call=True)
        request = Request((Message("user", ("?",)),), tools=tools)
        rules = {each.param: make_rule(each) for each in constraints(request, form, tags)}
        (grammar,) = grammars(tools, rules, form, tags, lambda spelling: None)
        self._form = form
        self._ids = dict(tags.token_ids)
        self._matcher = new_matcher(BYTES, grammar.source)
        assert not self._matcher.is_error(), self._matcher.get_error()
        # Left to chance, a walk would never spell the end of a string.
        self._endings = [self._encode(text) for text in ("\n</parameter>", "</arg_value>", '<|"|>', "</arg_key>")]

    def takes(self, arguments):
        tokens = self._encode(self._form.write("f", json.dumps(arguments, ensure_ascii=False)))
        matcher = self._matcher.deep_copy()
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def random_calls(self, rng, count, max_tokens=400):
        """Those of `count` random walks that end in time. `rng` is numpy's."""
        spellings = {token_id: text.encode() for text, token_id in self._ids.items()}
        for _ in range(count):
            walker = self._matcher.deep_copy()
            tokens = []
            while len(tokens) < max_tokens and not walker.is_accepting():
                tokens += self._step(walker, rng)
            if walker.is_accepting():
                yield b"".join(spellings.get(token) or bytes([token]) for token in tokens).decode()

    def _step(self, walker, rng):
        endings = [each for each in self._endings if walker.validate_tokens(each) == len(each)]
        if endings and rng.random() < 0.25:
            tokens = endings[rng.integers(len(endings))]
        else:
            sums = (_WEIGHTS * (np.frombuffer(walker.compute_logit_bias(), np.uint8) > 0)).cumsum()
            assert not walker.is_error(), walker.get_error()
            tokens = [int(np.searchsorted(sums, (1 - rng.random()) * sums[-1]))]
        assert walker.consume_tokens(tokens), walker.get_error()
        return tokens

    def _encode(self, text):
        for tag, token_id in self._ids.items():
            if tag in text:
                before, after = text.split(tag, 1)
                return [*self._encode(before), token_id, *self._encode(after)]
        return list(text.encode())
