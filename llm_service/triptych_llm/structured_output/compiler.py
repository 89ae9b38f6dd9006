"""Compiles requests' grammars, away from the engine's thread and the event loop."""

import asyncio
import threading
from collections.abc import Callable, Collection, Mapping, Sequence

from llguidance import LLTokenizer

from triptych_common.cpus import num_cores
from triptych_common.errors import Unsupported
from triptych_llm.reasoning.parser import Markers
from triptych_llm.request import Request
from triptych_llm.structured_output.calls import CallFormat
from triptych_llm.structured_output.constraint import Rule
from triptych_llm.structured_output.grammar import constraints, grammars, needs_grammar
from triptych_llm.structured_output.lane import Lane
from triptych_llm.structured_output.lark import Tags
from triptych_llm.structured_output.logits_processor import GrammarLogitsProcessor, Vocabulary
from triptych_llm.structured_output.masks import Budget, MaskThreads, Position
from triptych_llm.structured_output.matcher import Matcher
from triptych_llm.structured_output.thinking import MarkupTokens
from triptych_llm.structured_output.trial import Trials, Verdict
from triptych_llm.tokenizer import Tokenizer


class GrammarCompiler:
    """Makes logits processors for one model. It indexes the vocabulary at the first use, which shortens the start."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: Collection[int], form: CallFormat) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos = eos
        self._form = form
        token_ids = {tag: tokenizer.control_id(tag) for tag in (*form.tags, form.lead)}
        self._tags = Tags(tuple((tag, token_id) for tag, token_id in token_ids.items() if token_id is not None))
        self._trials = Trials()
        self._quick = Lane(2, "grammar")
        self._slow = Lane(1, "slow-grammar")  # For those whose trial was slow, so that they delay only each other.
        self._lock = threading.Lock()
        self._indexed: Vocabulary | None = None
        self._markup_tokens: MarkupTokens | None = None

    async def logits_processors(self, request: Request) -> Sequence[GrammarLogitsProcessor | None]:
        """One for each choice. They are None if the request needs no grammar."""
        if not needs_grammar(request):
            return [None] * request.num_choices
        wanted = constraints(request, self._form, self._tags)
        verdict = await self._trials.verdict(wanted, request.cache_salt) if wanted else Verdict([], is_quick=True)
        rules = {constraint.param: rule for constraint, rule in zip(wanted, verdict.rules, strict=True)}
        lane = self._quick if verdict.is_quick else self._slow
        async with lane.turn(sum(each.characters for each in wanted)):
            return await lane.run(lambda: self._compile(request, rules))

    async def token_index(self) -> LLTokenizer:
        return (self._indexed or await asyncio.to_thread(self._vocabulary)).index

    async def token_bytes(self) -> Callable[[int], bytes]:
        """A function that gives a token's bytes, which need not be whole characters."""
        index = await self.token_index()
        return lambda token_id: index.decode_bytes([token_id]) if token_id < self._tokenizer.size else b""

    async def markup_tokens(self, markers: Markers) -> MarkupTokens:
        """For the model's own markers."""
        return self._markup_tokens or await asyncio.to_thread(self._find_markup_tokens, markers)

    def _find_markup_tokens(self, markers: Markers) -> MarkupTokens:
        vocabulary = self._vocabulary()
        with self._lock:
            self._markup_tokens = self._markup_tokens or MarkupTokens(markers, vocabulary, self._tokenizer, self._eos)
            return self._markup_tokens

    def _vocabulary(self) -> Vocabulary:
        with self._lock:
            if not self._indexed:
                source, size = self._tokenizer.serialized()
                try:
                    index = LLTokenizer(source, max(size, self._vocab_size), sorted(self._eos) or None)
                except ValueError as error:
                    message = f"This model's tokenizer allows no grammar, no logprobs and no prediction: {error}"
                    raise Unsupported(message) from None
                threads = MaskThreads(num_cores())
                self._indexed = Vocabulary(index, self._tokenizer.size, threads)
            return self._indexed

    def _tag_id(self, spelling: str) -> int | None:
        """The token of a tag such as `<think>` or `<tool_call>`. Control tokens and placeholders have no text."""
        index = self._vocabulary().index
        match index.tokenize_str(spelling, parse_special=True):
            case [token_id] if index.is_special_token(token_id) and self._tokenizer.has_text(token_id):
                return None if token_id in self._eos else token_id
        return None

    def _compile(self, request: Request, rules: Mapping[str, Rule]) -> list[GrammarLogitsProcessor]:
        vocabulary = self._vocabulary()
        wanted = grammars(request.tools, rules, self._form, self._tags, self._tag_id)
        if request.token_limits.allowed_token_ids:
            wanted = [grammar.with_any_spelling() for grammar in wanted]
        position = Position([Matcher.of(grammar, vocabulary.index) for grammar in wanted], Budget())
        vocabulary.threads.fill([position])  # The first mask is often the slowest, and all choices share it.
        processor = GrammarLogitsProcessor(position, wanted, vocabulary)
        processor.check()
        return [processor, *(processor.copy() for _ in range(request.num_choices - 1))]
