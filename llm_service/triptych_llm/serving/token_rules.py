"""Turns a request's rules for its tokens into logits processors, or refuses them."""

import asyncio
from collections.abc import Collection, Container, Sequence

from triptych_llm.reasoning.parser import ReasoningParser
from triptych_llm.request import Request, require
from triptych_llm.serving.served_model import ChatConfig
from triptych_llm.structured_output.compiler import GrammarCompiler
from triptych_llm.structured_output.logits_processor import GrammarLogitsProcessor
from triptych_llm.structured_output.thinking import ThinkingLogitsProcessor
from triptych_llm.worker.sampler import LogitsProcessor
from triptych_llm.worker.token_limits import (
    AllowedTokensLogitsProcessor,
    BadWords,
    BadWordsLogitsProcessor,
    TokenSpellings,
)

_MAX_LISTED_TOKENS = 4096


class TokenRules:
    """Makes the logits processors of one model's requests. Use it from the event loop."""

    def __init__(self, chat: ChatConfig, grammars: GrammarCompiler) -> None:
        self._chat = chat
        self._grammars = grammars
        self._spellings: TokenSpellings | None = None  # Made at the first use.
        self._indexing = asyncio.Lock()

    def check_listed_tokens(self, request: Request) -> None:
        self._check_listed(request.stopping.token_ids, "stop_token_ids")
        self._check_listed(request.sampling.logit_bias, "logit_bias")

    async def logits_processors(self, request: Request) -> list[list[LogitsProcessor]]:
        """Those of each choice. A grammar comes last, so that it is not blamed when a limit has left it no token."""
        limits = request.token_limits
        words = await self._bad_words(limits.bad_words) if limits.bad_words else None
        allowed = await asyncio.to_thread(self._allowed_tokens, request, words) if limits.allowed_token_ids else None
        return [
            [each for each in (allowed, words and BadWordsLogitsProcessor(words), grammar) if each]
            for grammar in await self._grammars.logits_processors(request)
        ]

    async def leave_thinking_free(
        self, processors: list[list[LogitsProcessor]], parser: ReasoningParser, shown: Container[int]
    ) -> None:
        """Has the grammar of each choice wait for its answer."""
        for own in processors:
            if own and isinstance(grammar := own[-1], GrammarLogitsProcessor):
                tokens = await self._grammars.markup_tokens(parser.markers)
                own[-1] = ThinkingLogitsProcessor(grammar, parser, tokens, shown)

    def _check_listed(self, token_ids: Collection[int], param: str) -> None:
        size = self._chat.vocab_size
        known = len(token_ids) <= _MAX_LISTED_TOKENS and all(token_id < size for token_id in token_ids)
        require(known, param, f"at most {_MAX_LISTED_TOKENS} tokens below {size}")

    async def _bad_words(self, words: Sequence[str]) -> BadWords:
        async with self._indexing:
            if not self._spellings:
                token_bytes = await self._grammars.token_bytes()
                self._spellings = await asyncio.to_thread(TokenSpellings, token_bytes, self._chat.vocab_size)
        return await asyncio.to_thread(BadWords, words, self._spellings)

    def _allowed_tokens(self, request: Request, words: BadWords | None) -> AllowedTokensLogitsProcessor:
        """It refuses a list with which no answer could start."""
        param = "allowed_token_ids"
        token_ids = set(request.token_limits.allowed_token_ids)
        require(max(token_ids) < self._chat.vocab_size, param, f"tokens below {self._chat.vocab_size}")
        if words:
            token_ids.difference_update(words.last_tokens.get(b"", ()))
            require(bool(token_ids), param, "a list with a token that is not one of `bad_words`")
        if request.stopping.min_tokens:
            goes_on = not token_ids <= request.stopping.stop_token_ids(self._chat.eos_token_ids)
            require(goes_on, param, "a list with a token that does not end the answer, when `min_tokens` is set")
        return AllowedTokensLogitsProcessor(token_ids)
