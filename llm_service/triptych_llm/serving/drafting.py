"""Gives each choice of a request the sources of drafts that apply to it."""

import functools
from collections.abc import Container, Iterator, Sequence

from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.inputs.lanes import PromptLanes
from triptych_llm.inputs.prompt import Prompt
from triptych_llm.reasoning.parser import ReasoningParser
from triptych_llm.request import Request
from triptych_llm.serving.served_model import ChatConfig
from triptych_llm.speculation.ngrams import NgramSource, PromptGrams
from triptych_llm.speculation.prediction import Prediction, PredictionSource
from triptych_llm.speculation.sources import CombinedDrafter, Source
from triptych_llm.speculation.spelling import Spelling
from triptych_llm.structured_output.compiler import GrammarCompiler
from triptych_llm.structured_output.drafts import GrammarSource, drafting_budget
from triptych_llm.structured_output.logits_processor import GrammarLogitsProcessor
from triptych_llm.structured_output.thinking import ThinkingLogitsProcessor
from triptych_llm.tokenizer import Tokenizer


class DrafterBuilder:
    """Use it from the event loop. The work that grows with a request goes to the lanes, and its choices share it."""

    def __init__(self, tokenizer: Tokenizer, chat: ChatConfig, grammars: GrammarCompiler, lanes: PromptLanes) -> None:
        self._tokenizer = tokenizer
        self._ngrams = chat.ngrams
        self._grammars = grammars
        self._lanes = lanes

    async def prediction(
        self, request: Request, reasoning: ReasoningParser | None, shown: Container[int]
    ) -> Prediction | None:
        """`shown` are the control tokens that the answer's text has."""
        if (text := request.prediction) is None:
            return None
        spelling = Spelling(await self._grammars.token_index(), self._tokenizer, shown)
        return await self._lanes.run_on_text(text, lambda: Prediction(text, spelling, reasoning))

    async def attach(
        self, request: Request, prompt: Prompt, sequence: SequenceState, prediction: Prediction | None
    ) -> list[CombinedDrafter]:
        """Gives a drafter to the sequence and each of its forks, unless the request has no source of drafts."""
        start = sequence.num_prompt_tokens
        choices = sequence.with_forks
        sources: dict[str, Sequence[Source]] = {}
        if not request.token_limits.allowed_token_ids:  # With those, a grammar forces a text but not its tokens.
            sources["grammar"] = list(self._grammar_sources(choices))
        if prediction:
            sources["prediction"] = [PredictionSource(prediction, start) for _ in choices]
        if config := self._ngrams:
            grams = await self._lanes.run(request, lambda: PromptGrams(prompt.token_ids, config))
            is_text = functools.partial(self._tokenizer.has_text, shown=self._tokenizer.doctag_ids)
            sources["ngram"] = [NgramSource(grams, start, is_text) for _ in choices]
        names = [name for name, of_choices in sources.items() if of_choices]
        drafters = [CombinedDrafter({name: sources[name][each.choice] for name in names}) for each in choices if names]
        for choice, drafter in zip(choices, drafters, strict=False):
            choice.draft_with(drafter)
        return drafters

    def _grammar_sources(self, choices: Sequence[SequenceState]) -> Iterator[GrammarSource]:
        budget = drafting_budget()
        for choice in choices:
            for processor in choice.sampler.logits_processors:
                if isinstance(processor, GrammarLogitsProcessor | ThinkingLogitsProcessor):
                    yield GrammarSource(processor, Spelling(processor.vocabulary.index, self._tokenizer, ()), budget)
