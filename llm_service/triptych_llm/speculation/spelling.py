"""Tokens as the bytes of an answer, and back."""

import itertools
from collections.abc import Container
from dataclasses import dataclass

from llguidance import LLTokenizer

from triptych_llm.tokenizer import Tokenizer


@dataclass(frozen=True)
class Spelling:
    """Works on pieces from the middle of a text, which need not be whole characters. Safe on any thread."""

    index: LLTokenizer
    tokenizer: Tokenizer
    shown: Container[int]  # The control tokens that have text in this answer.

    def has_text(self, token_id: int) -> bool:
        return self.tokenizer.has_text(token_id, self.shown)

    def text(self, token_id: int) -> bytes:
        return self.index.decode_bytes([token_id]) if self.has_text(token_id) else b""

    def tokens(self, text: bytes) -> list[int]:
        """Up to any control token or placeholder that the text spells."""
        return list(itertools.takewhile(self.has_text, self.index.tokenize_bytes(text)))
