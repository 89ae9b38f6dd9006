"""Compiles requests' grammars, away from the engine's thread and the event loop."""

import asyncio
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from triptych_common.cpus import max_threads
from triptych_common.errors import InvalidRequest, Unsupported
from triptych_llm.request import Request
from triptych_llm.structured_output.call_format import CallFormat
from triptych_llm.structured_output.grammar import Grammar, grammars, needs_grammar
from triptych_llm.structured_output.logits_processor import GrammarLogitsProcessor, MaskFiller, problem_of
from triptych_llm.structured_output.trial import Trials
from triptych_llm.tokenizer import Tokenizer

# The default row holds too few items for the first key of an object with some hundred optional ones.
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)


class GrammarCompiler:
    """Makes logits processors for one model. It indexes the vocabulary at the first use, which shortens the start."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: Collection[int], form: CallFormat) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos = eos
        self._form = form
        self._threads = ThreadPoolExecutor(2, "grammar")  # Its own, so that slow schemas delay no other request.
        self._trials = Trials()
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None

    async def logits_processors(self, request: Request) -> Sequence[GrammarLogitsProcessor | None]:
        """One for each choice. They are None if the request needs no grammar."""
        if not needs_grammar(request):
            return [None] * request.num_choices
        return await asyncio.wrap_future(self._threads.submit(self._logits_processors, request))

    async def token_bytes(self) -> Callable[[int], bytes]:
        """A function that gives a token's bytes, which need not be whole characters."""
        vocabulary = self._index or await asyncio.to_thread(self._vocabulary)
        return lambda token_id: vocabulary.decode_bytes([token_id]) if token_id < self._tokenizer.size else b""

    def _vocabulary(self) -> LLTokenizer:
        with self._lock:
            if not self._index:
                source, size = self._tokenizer.serialized()
                try:
                    self._index = LLTokenizer(source, max(size, self._vocab_size), sorted(self._eos) or None)
                except ValueError as error:
                    raise Unsupported(f"This model's tokenizer allows no grammar and no logprobs: {error}") from None
                self._masks = MaskFiller(LLExecutor(max_threads()), self._index.vocab_size, self._tokenizer.size)
            return self._index

    def _logits_processors(self, request: Request) -> list[GrammarLogitsProcessor]:
        wanted = grammars(request, self._form, self._tokenizer)
        matchers = [self._matcher(grammar) for grammar in wanted]
        processor = GrammarLogitsProcessor(matchers, wanted[0].param, self._masks)
        return [processor.copy() for _ in range(request.num_choices)]

    def _matcher(self, grammar: Grammar) -> LLMatcher:
        if not self._trials.passes([part.source for part in grammar.parts or [grammar]]):
            raise InvalidRequest("The schema or pattern is too complex to compile.", grammar.param)
        matcher = self._compile(grammar)
        if not matcher.is_error():
            return matcher
        parts = ((part, self._compile(part)) for part in grammar.parts)
        grammar, matcher = next((pair for pair in parts if pair[1].is_error()), (grammar, matcher))
        raise InvalidRequest(f"The schema or pattern cannot be compiled: {problem_of(matcher)}", grammar.param)

    def _compile(self, grammar: Grammar) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary(), grammar.source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # The first is the slowest, and shows a grammar that nothing matches.
        return matcher
