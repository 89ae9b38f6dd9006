"""Drafts from a grammar: the text that it forces, and past optional white space, the text that it forces next."""

import functools
from collections.abc import Sequence

import numpy as np
from llguidance import LLTokenizer

from triptych_kernels.sampling.masks import bits_of
from triptych_llm.speculation.sources import NO_DRAFT, Draft
from triptych_llm.speculation.spelling import Spelling
from triptych_llm.structured_output.logits_processor import GrammarLogitsProcessor
from triptych_llm.structured_output.masks import Budget
from triptych_llm.structured_output.matcher import Matcher
from triptych_llm.structured_output.spacing import SPACE, JsonSpacing
from triptych_llm.structured_output.thinking import ThinkingLogitsProcessor

_MAX_CREDIT_S = 0.1
_EARNED_PER_DRAFT_S = 0.005
_BYTES_PER_TOKEN = 8
_FREE_TEXT_BYTES = 32  # Where more than this many may come next, the grammar leaves the text to the model.
_SPECIAL_MARK = b"\xff"  # In llguidance's forced bytes, a special token begins with it.


def drafting_budget() -> Budget:
    """For one request's drafts. It is apart from that of its masks, so to spend it ends only the drafts."""
    return Budget(_MAX_CREDIT_S, _EARNED_PER_DRAFT_S)


class _ByteTokens:
    """The tokens that are one byte, other than white space. A mask's bits for them say how the text may go on."""

    def __init__(self, index: LLTokenizer) -> None:
        spellings = {byte: index.tokenize_bytes(bytes([byte])) for byte in range(256) if byte not in SPACE}
        token_ids = {byte: tokens[0] for byte, tokens in spellings.items() if len(tokens) == 1}
        self._bytes = np.array(list(token_ids), np.uint8)
        self._offsets, self._bits = bits_of(list(token_ids.values()))

    def allowed(self, mask: bytes) -> bytes:
        return self._bytes[np.frombuffer(mask, np.uint8)[self._offsets] & self._bits > 0].tobytes()


_byte_tokens = functools.lru_cache(16)(_ByteTokens)


class GrammarSource:
    """Looks ahead on a copy of one output's matcher, so the grammar that holds the output is never touched."""

    def __init__(
        self, processor: GrammarLogitsProcessor | ThinkingLogitsProcessor, spelling: Spelling, budget: Budget
    ) -> None:
        self._processor = processor
        self._spelling = spelling
        self._budget = budget
        self._byte_tokens = _byte_tokens(spelling.index)
        self._spacing = JsonSpacing()
        self._num_read = 0

    def guess(self, token_ids: Sequence[int], most: int) -> Draft:
        grammar = self._processor.in_force
        if not grammar or self._budget.is_spent or len(grammar.position.matchers) > 1 or self._is_within_text(grammar):
            return NO_DRAFT
        position = grammar.position
        threads = grammar.vocabulary.threads
        threads.fill([position])  # The next step needs this mask anyway.
        if position.budget.is_spent or not position.mask:
            return NO_DRAFT
        self._spacing.add(self._spelling.index.decode_bytes(grammar.token_ids[self._num_read :]))
        self._num_read = len(grammar.token_ids)
        following = self._byte_tokens.allowed(position.mask)
        if len(following) > 1 and not self._spacing.lead_to(following):
            return NO_DRAFT
        work = functools.partial(self._look_ahead, position.matchers[0], position.mask, most * _BYTES_PER_TOKEN)
        draft = self._spelling.tokens(threads.run(work, self._budget))
        return Draft(draft[:most], len(draft[:-1][:most]))  # The last may merge with what the model writes next.

    def _is_within_text(self, grammar: GrammarLogitsProcessor) -> bool:
        """Whether the last token was a word of the model's free choice. It spares most steps the wait for a mask."""
        if not (grammar.last_mask and self._spelling.text(grammar.token_ids[-1])[-1:].isalnum()):
            return False
        return len(self._byte_tokens.allowed(grammar.last_mask)) > _FREE_TEXT_BYTES

    def _look_ahead(self, original: Matcher, mask: bytes, most_bytes: int) -> bytes:
        """On a mask thread. Each place's mask comes first, which does the grammar's work there without the GIL."""
        matcher = original.copy()
        spacing = self._spacing.copy()
        text = b""
        while len(text) < most_bytes and not matcher.inner.is_stopped():
            forced = matcher.inner.compute_ff_bytes()
            guessed = forced or spacing.lead_to(self._byte_tokens.allowed(mask))
            piece = guessed[:most_bytes].partition(_SPECIAL_MARK)[0]
            token_ids = self._spelling.tokens(piece)
            if not token_ids or not all(map(matcher.consume, token_ids)):
                break
            text += piece
            spacing.add(piece)
            mask = matcher.compute_bitmask()
        return text
