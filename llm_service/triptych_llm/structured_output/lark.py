"""What the trial and the service share of llguidance: its syntax, and its limits."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# White space is bounded, or a model that wants to say something else would fill the answer with it.
INDENTED = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}
ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
COMPACT = {"whitespace_flexible": False}

ANY_TEXT = "/(?s:.*)/"
A_TOKEN = "<|tool|>"  # Stands for any of a model's tokens in `error_of`, whose vocabulary has it.

_LIMITS = LLParserLimits(
    max_items_in_row=20_000,  # The default is too few for the first key of an object with some hundred optional ones.
    # All work that depends on the vocabulary is left to the masks, which have a budget. They get the fuel for it.
    precompute_large_lexemes=False,
    step_lexer_fuel=1_200_000,
    step_max_items=5_000_000,  # Where a grammar is parsed by characters, each of the vocabulary's takes some.
    verbose_errors=False,
)


@dataclass(frozen=True)
class Tags:
    """Writes markup for one model: as its token where it has one, and otherwise as text."""

    token_ids: tuple[tuple[str, int], ...] = ()  # By spelling.

    def __call__(self, text: str) -> str:
        if self.is_token(text):
            return f"<[{dict(self.token_ids)[text]}]>"
        return json.dumps(text) if text else ""

    def is_token(self, text: str) -> bool:
        return text in dict(self.token_ids)


def without_token_ids(body: str) -> str:
    """A rule that `Tags` helped to write, as `error_of` takes it."""
    return re.sub(r"<\[\d+\]>", A_TOKEN, body)


def text_without(texts: Sequence[str]) -> str:
    """A lexeme for any text that contains none of these."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(json.dumps, texts))}) {ANY_TEXT})"


def json_rule(schema: dict[str, Any], spacing: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': spacing})}"


def nested(grammar: str) -> str:
    """A whole grammar as the body of a rule."""
    return f"%lark {{{grammar}\n}}"


def new_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles a grammar, without the GIL. A failure shows in `is_error`."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)


def error_of(body: str) -> str:
    """What llguidance has against a rule, for a vocabulary of bytes. Only the trial's process may ask."""
    matcher = new_matcher(_bytes(), f"start: {body}")
    matcher.compute_bitmask()  # It shows a grammar that nothing matches.
    return matcher.get_error()


def matching(body: str, texts: Sequence[str]) -> set[str]:
    """Those of the texts that a rule or a lexeme allows. Only the trial's process may ask."""
    matcher = new_matcher(_bytes(), f"start: {body}" if body.startswith("%") else f"start: LEXEME\nLEXEME: {body}")

    def matches(text: bytes) -> bool:
        own = matcher.deep_copy()
        return own.try_consume_tokens(list(text)) == len(text) and own.is_accepting()

    return {text for text in texts if matches(text.encode())}


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
