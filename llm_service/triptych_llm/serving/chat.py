"""A Generate request's path through the service, from validated input to its last event."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from triptych_common.media import Description
from triptych_llm.encoder.affinity import routing_keys
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.encoder.session import MediaSession
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.sequence_state import SequenceState, TokenOutput
from triptych_llm.inputs.builder import Outline
from triptych_llm.inputs.items import build_prompt, part_reports
from triptych_llm.inputs.lanes import PromptLanes
from triptych_llm.inputs.prompt import Prompt
from triptych_llm.reasoning.parser import ReasoningParser
from triptych_llm.request import Request
from triptych_llm.serving.drafting import DrafterBuilder
from triptych_llm.serving.output_processor import ChoiceFinishReason, Delta, NoOutput, OutputProcessor
from triptych_llm.serving.prompt_logprobs import PromptLogprobs, prompt_logprobs_events
from triptych_llm.serving.sequences import SequenceBuilder
from triptych_llm.serving.served_model import ChatConfig, ServedModel
from triptych_llm.serving.thinking import ThinkingRules
from triptych_llm.serving.token_rules import TokenRules
from triptych_llm.speculation.prediction import Prediction, PredictionTally
from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.calls.parser import CallParser
from triptych_llm.structured_output.compiler import GrammarCompiler
from triptych_llm.structured_output.json_text import read_parameters
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import MediaReport, Timings, Usage


@dataclass(frozen=True)
class Accepted:
    """The first event: the input is good, and has been counted."""

    usage: Usage
    prompt_token_ids: Sequence[int]  # This and the text are empty unless they were asked for.
    prompt_text: str
    splits_reasoning: bool = False


@dataclass(frozen=True)
class Finished:
    """The last event."""

    reasons: list[ChoiceFinishReason]  # Of each choice.
    usage: Usage
    media: list[MediaReport]
    timings: Timings


Event = Accepted | PromptLogprobs | Delta | Finished


class ChatService:
    """Answers Generate and CountTokens."""

    def __init__(self, model: ServedModel, chat: ChatConfig, engine: AsyncEngine, encoders: EncoderClient) -> None:
        self.default_sampling = chat.default_sampling
        self.lanes = PromptLanes()
        self._model = model
        self._chat = chat
        self._engine = engine
        self._encoders = encoders
        self._grammars = GrammarCompiler(model.tokenizer, chat.vocab_size, chat.eos_token_ids, chat.call_format)
        self._rules = TokenRules(chat, self._grammars)
        self._thinking = chat.reasoning and ThinkingRules(chat.reasoning, model.tokenizer, chat.prompts)
        self._sequences = SequenceBuilder(model, chat, engine.config.prefix_caching)
        self._drafters = DrafterBuilder(model.tokenizer, chat, self._grammars, self.lanes)

    async def count(self, request: Request, request_id: str) -> tuple[Prompt, list[MediaReport]]:
        """The request's prompt, and each media part's report. The media is decoded, but not encoded."""
        placed = self._chat.prompts.in_prompt_order(request)
        outline = await self._outline(placed)
        with self._media_session(placed, request_id) as media:
            descriptions = await media.describe(outline.background)
            prompt = await self._build_prompt(placed, outline, descriptions)
        reports = part_reports(descriptions, (item.report for item in prompt.media))
        return prompt, request.in_own_order(placed, reports)

    async def generate(self, request: Request, stats: RequestStats) -> AsyncGenerator[Event, None]:
        """The request's events. Closing the generator, or cancelling its reader, stops the work in both services."""
        self._rules.check_listed_tokens(request)
        sent = request
        request = self._chat.prompts.in_prompt_order(sent)
        outline = await self._outline(request)
        processors = await self._rules.logits_processors(request)
        token_bytes = await self._grammars.token_bytes() if request.output_options.has_logprobs else None
        tools = await self._callable_tools(request)
        reasons: dict[int, ChoiceFinishReason] = {}
        thought = [0] * request.num_choices
        with self._media_session(request, stats.request_id, stats) as media:
            prompt = await self._build_prompt(request, outline, await media.describe(outline.background))
            accepted = await self._accepted(request, prompt)
            reasoning = await self._reasoning_parser(request, prompt)
            shown = self._sequences.shown_controls(request, reasoning)
            if reasoning:
                await self._rules.leave_thinking_free(processors, reasoning, shown)
            prediction = await self._drafters.prediction(request, reasoning, shown)
            outputs = [self._output_processor(request, tools, token_bytes, prediction) for _ in processors]
            sequence = self._sequences.build(request, prompt, media.place(prompt.media), processors, reasoning)
            drafters = await self._drafters.attach(request, prompt, sequence, prediction)
            stats.accept(accepted.usage)
            try:
                async with self._engine.generate(sequence, media, stats) as batches:
                    yield accepted
                    batch = await anext(batches)  # With the first token, all about the prompt is known.
                    stats.update(self._prompt_usage(request, prompt, sequence))
                    if token_bytes and request.output_options.prompt_logprobs is not None:
                        for event in prompt_logprobs_events(prompt, sequence.prompt_scores, token_bytes):
                            yield event
                    while batch:
                        for delta in _deltas(batch, outputs, thought, stats):
                            if delta.finish_reason:
                                reasons[delta.index] = delta.finish_reason
                            yield delta
                        batch = await anext(batches, [])
            finally:
                usage = _final_usage(request, self._prompt_usage(request, prompt, sequence), sequence)
                stats.update(dataclasses.replace(usage, prediction=stats.usage.prediction))
                for drafter in drafters:
                    stats.add_drafts(drafter.counts)
        timings = stats.close("length" if "length" in reasons.values() else "stop")
        reports = sent.in_own_order(request, media.reports())
        yield Finished([reasons[choice] for choice in sorted(reasons)], stats.usage, reports, timings)

    def _media_session(self, request: Request, request_id: str, stats: RequestStats | None = None) -> MediaSession:
        adapter = request.lora.adapter
        keys = functools.partial(routing_keys, request)
        return MediaSession(self._encoders, request.media(), request_id, request.cache_salt, stats, adapter, keys)

    async def _outline(self, request: Request) -> Outline:
        return await self.lanes.run(request, lambda: self._chat.prompts.outline(request))

    async def _build_prompt(self, request: Request, outline: Outline, descriptions: Sequence[Description]) -> Prompt:
        if not descriptions:
            return Prompt(outline.token_ids)
        build = functools.partial(build_prompt, self._chat.prompts, request, outline, descriptions)
        return await self.lanes.run(request, build, num_pages=sum(len(each.pages) for each in descriptions))

    async def _accepted(self, request: Request, prompt: Prompt) -> Accepted:
        options = request.output_options
        text = ""
        if options.return_prompt_text:
            text = await self.lanes.run(request, lambda: self._model.tokenizer.spell(prompt.token_ids))
        token_ids = prompt.token_ids if options.return_token_ids else ()
        splits = bool(self._thinking and self._thinking.splits(request))
        return Accepted(_usage_before_output(request, prompt), token_ids, text, splits)

    async def _reasoning_parser(self, request: Request, prompt: Prompt) -> ReasoningParser | None:
        if not (thinking := self._thinking):
            return None
        return await self.lanes.run(request, lambda: thinking.parser(request, prompt.token_ids))

    def _prompt_usage(self, request: Request, prompt: Prompt, sequence: SequenceState) -> Usage:
        usage = _usage_before_output(request, prompt, sequence.num_cached_tokens or 0)
        return dataclasses.replace(usage, reasoning_tokens=0) if self._thinking and request.messages else usage

    async def _callable_tools(self, request: Request) -> Mapping[str, ParameterTypes]:
        """By name. Their schemas are read only for a format that needs them."""
        tools = request.tools.allowed
        if not tools or not self._chat.call_format.needs_types:
            return dict.fromkeys((tool.name for tool in tools), ParameterTypes())
        return await self.lanes.run(request, lambda: {t.name: ParameterTypes.of(read_parameters(t)) for t in tools})

    def _output_processor(
        self,
        request: Request,
        tools: Mapping[str, ParameterTypes],
        token_bytes: Callable[[int], bytes] | None,
        prediction: Prediction | None,
    ) -> OutputProcessor | NoOutput:
        if request.stopping.max_tokens == 0:
            return NoOutput()
        call_parser = CallParser(self._chat.call_format, tools) if tools else None
        return OutputProcessor(call_parser, token_bytes, PredictionTally(prediction) if prediction else None)


def _usage_before_output(request: Request, prompt: Prompt, prefix_hit: int = 0) -> Usage:
    usage = prompt.usage(prefix_hit)
    return usage if request.prediction is None else usage.with_predicted(0, 0)


def _deltas(
    batch: Iterable[TokenOutput], outputs: Sequence[OutputProcessor | NoOutput], thought: list[int], stats: RequestStats
) -> Iterator[Delta]:
    """One for each choice that has tokens in the batch. Each is counted as it is taken.

    `thought` has the reasoning tokens of each choice that were counted before, and is kept up to date.
    """
    by_choice = defaultdict(list)
    for token in batch:
        by_choice[token.choice].append(token)
    for choice, tokens in by_choice.items():
        delta = outputs[choice].process(tokens)
        stats.update(stats.usage.with_more(len(delta.token_ids), delta.num_reasoning_tokens - thought[choice]))
        if delta.predicted:
            stats.update(stats.usage.with_predicted(*delta.predicted))
        thought[choice] = delta.num_reasoning_tokens
        delta.usage = stats.usage
        yield delta


def _final_usage(request: Request, prompt_usage: Usage, sequence: SequenceState) -> Usage:
    """It counts tokens that a cancelled call never sent, but not those that `NoOutput` drops."""
    choices = [] if request.stopping.max_tokens == 0 else sequence.with_forks
    thought = sum(each.num_reasoning_tokens for each in choices)
    generated = sum(each.num_output_tokens for each in choices)
    return prompt_usage.with_more(generated, thought)
