"""What the trial and the service share of llguidance: its syntax for a schema, and its limits."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# White space is bounded, or a model that wants to say something else would fill the answer with it.
INDENTED = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}
ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_LIMITS = LLParserLimits(
    max_items_in_row=20_000,  # The default is too few for the first key of an object with some hundred optional ones.
    # All work that depends on the vocabulary is left to the masks, which have a budget. They get the fuel for it.
    precompute_large_lexemes=False,
    step_lexer_fuel=1_200_000,
    verbose_errors=False,
)


def json_rule(schema: dict[str, Any], spacing: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': spacing})}"


def new_matcher(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    """Compiles a grammar, without the GIL. A failure shows in `is_error`."""
    return LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
