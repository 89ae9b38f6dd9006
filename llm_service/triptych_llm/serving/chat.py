"""A Generate request's path through the service, from validated input to its last event."""

import dataclasses
import secrets
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from dataclasses import dataclass

from triptych_llm.encoder.client import EncoderClient
from triptych_llm.encoder.session import MediaSession
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState, TokenOutput
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.inputs.builder import Outline
from triptych_llm.inputs.lanes import PromptLanes
from triptych_llm.inputs.prompt import Prompt
from triptych_llm.request import Request, SamplingParams, require
from triptych_llm.serving.output_processor import ChoiceFinishReason, Delta, OutputProcessor
from triptych_llm.serving.served_model import ChatConfig, ServedModel
from triptych_llm.structured_output.call_parser import CallParser
from triptych_llm.structured_output.compiler import GrammarCompiler
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import CacheOutcome, MediaReport, Timings, Usage
from triptych_llm.worker.sampler import LogitsProcessor, SamplerConfig

_MAX_LISTED_TOKENS = 4096
# By whether the encoder had the item's embeddings. If it was never asked, the prefix cache had them.
_CACHE_OUTCOMES: dict[bool | None, CacheOutcome] = {False: "miss", True: "embedding", None: "kv"}


@dataclass(frozen=True)
class Accepted:
    """The first event: the input is good, and has been counted."""

    usage: Usage


@dataclass(frozen=True)
class Finished:
    """The last event."""

    reasons: list[ChoiceFinishReason]  # Of each choice.
    usage: Usage
    media: list[MediaReport]
    timings: Timings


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

    async def count(self, request: Request, request_id: str) -> Prompt:
        """The request's prompt. Its media is decoded, but not encoded."""
        outline = await self._outline(request)
        with MediaSession(self._encoders, request.media(), request_id, request.cache_salt) as media:
            return await self._build_prompt(request, outline, media)

    async def generate(
        self, request: Request, stats: RequestStats
    ) -> AsyncGenerator[Accepted | Delta | Finished, None]:
        """The request's events. Closing the generator, or cancelling its reader, stops the work in both services."""
        self._check_token_ids(stop_token_ids=request.stopping.token_ids, logit_bias=request.sampling.logit_bias)
        outline = await self._outline(request)
        grammars = await self._grammars.logits_processors(request)
        outputs = await self._output_processors(request)
        reasons: dict[int, ChoiceFinishReason] = {}
        with MediaSession(self._encoders, request.media(), stats.request_id, request.cache_salt, stats) as media:
            prompt = await self._build_prompt(request, outline, media)
            sequence = self._sequence(request, prompt, media, grammars)
            stats.accept(prompt.usage())
            try:
                async with self._engine.generate(sequence, media, stats) as batches:
                    yield Accepted(stats.usage)
                    async for batch in batches:
                        for choice, tokens in _by_choice(batch).items():
                            stats.update(stats.usage.with_more(len(tokens)))
                            delta = outputs[choice].process(tokens)
                            delta.usage = _usage(prompt, sequence, stats.usage.completion_tokens)
                            if delta.finish_reason:
                                reasons[choice] = delta.finish_reason
                            yield delta
            finally:
                stats.update(_usage(prompt, sequence, sum(each.num_output_tokens for each in sequence.with_forks)))
        timings = stats.close("length" if "length" in reasons.values() else "stop")
        yield Finished([reasons[choice] for choice in sorted(reasons)], stats.usage, _reports(prompt, media), timings)

    def _check_token_ids(self, **fields: Collection[int]) -> None:
        size = self._chat.vocab_size
        for param, token_ids in fields.items():
            known = len(token_ids) <= _MAX_LISTED_TOKENS and all(token_id < size for token_id in token_ids)
            require(known, param, f"at most {_MAX_LISTED_TOKENS} tokens below {size}")

    async def _outline(self, request: Request) -> Outline:
        return await self.lanes.run(request, lambda: self._chat.prompts.outline(request))

    async def _build_prompt(self, request: Request, outline: Outline, media: MediaSession) -> Prompt:
        if originals := [description.size for description in await media.describe()]:
            return await self.lanes.run(request, lambda: self._chat.prompts.build(request, outline, originals))
        return Prompt(outline.token_ids)

    async def _output_processors(self, request: Request) -> list[OutputProcessor]:
        token_bytes = None if request.top_logprobs is None else await self._grammars.token_bytes()
        tool_names = {tool.name for tool in request.tools.allowed}
        return [
            OutputProcessor(CallParser(self._chat.call_format, tool_names) if tool_names else None, token_bytes)
            for _ in range(request.num_choices)
        ]

    def _sequence(
        self, request: Request, prompt: Prompt, media: MediaSession, grammars: Sequence[LogitsProcessor | None]
    ) -> SequenceState:
        """The first choice, which has the others as its forks."""
        stop_checker = StopChecker(request.stopping, self._chat.eos_token_ids, self._max_tokens(request, prompt))
        first, *others = (
            SamplerConfig(
                params=self._sampling_params(request, choice),
                prompt_token_ids=prompt.token_ids,
                min_tokens=request.stopping.min_tokens,
                stop_token_ids=stop_checker.stop_token_ids,
                top_logprobs=request.top_logprobs,
                logits_processor=grammar,
            )
            for choice, grammar in enumerate(grammars)
        )
        # Choices share blocks through the prefix cache. Where that is off, no other request may find them.
        salt = request.cache_salt if self._engine.config.prefix_caching else secrets.token_hex()
        detokenizer = Detokenizer(self._model.tokenizer, prompt.token_ids)
        items = media.place(prompt.media)
        sequence = SequenceState(prompt.token_ids, items, prompt.layout, first, detokenizer, stop_checker, salt)
        sequence.request_key = request.group or sequence.id
        for sampler in others:
            sequence.add_fork(sampler)
        return sequence

    def _sampling_params(self, request: Request, choice: int) -> SamplingParams:
        """Each choice has its own seed. Where tools are shown but may not be called, the call's opener is banned."""
        params = request.sampling
        if choice and params.seed is not None:
            params = dataclasses.replace(params, seed=params.seed + choice)
        opener = self._model.tokenizer.control_id(self._chat.call_format.opener)
        if request.tools.offered and not request.tools.allowed and opener is not None:
            params = dataclasses.replace(params, logit_bias={**params.logit_bias, opener: -100})
        return params

    def _max_tokens(self, request: Request, prompt: Prompt) -> int:
        room = self._model.limits.context(prompt.layout.cross_len) - len(prompt.token_ids)
        default = max(self._chat.default_max_tokens or room, request.stopping.min_tokens)
        return min(room, request.stopping.max_tokens or default)


def _usage(prompt: Prompt, sequence: SequenceState, completion_tokens: int) -> Usage:
    return prompt.usage(sequence.num_cached_tokens or 0, completion_tokens)


def _reports(prompt: Prompt, media: MediaSession) -> list[MediaReport]:
    return [
        dataclasses.replace(item.report, cache=_CACHE_OUTCOMES[media.was_cached.get(number)])
        for number, item in enumerate(prompt.media)
    ]


def _by_choice(tokens: Iterable[TokenOutput]) -> dict[int, list[TokenOutput]]:
    groups = defaultdict(list)
    for token in tokens:
        groups[token.choice].append(token)
    return groups
