"""A request's path through the service, from validated input to its last event."""

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from triptych_llm.encoder.client import EncoderPool
from triptych_llm.encoder.session import MediaFeed
from triptych_llm.engine.core import Job, Token
from triptych_llm.engine.detokenizer import Answer
from triptych_llm.engine.dispatch import Dispatcher
from triptych_llm.inputs.builder import Outline
from triptych_llm.inputs.prompt import Prompt
from triptych_llm.loading import Chat, LoadedModel
from triptych_llm.request import Request, SamplingParams, Stopping, require
from triptych_llm.serving.output_processor import Choice, Delta, Ending
from triptych_llm.structured_output.call_parser import CallParser
from triptych_llm.structured_output.compiler import Compiler
from triptych_llm.structured_output.grammar import is_guided
from triptych_llm.structured_output.logits_processor import GrammarGuide
from triptych_llm.telemetry.request_stats import Account
from triptych_llm.usage import MediaReport, Timings, Usage
from triptych_llm.worker.sampler import SamplerState

_MAX_LISTED_TOKENS = 4096
_OUTCOMES: dict[bool | None, Literal["miss", "embedding", "kv"]] = {False: "miss", True: "embedding", None: "kv"}


@dataclass(frozen=True)
class Accepted:
    usage: Usage


@dataclass(frozen=True)
class Finished:
    reasons: list[Ending]
    usage: Usage
    media: list[MediaReport]
    timings: Timings


class Generator:
    def __init__(self, model: LoadedModel, chat: Chat, dispatcher: Dispatcher, encoders: EncoderPool) -> None:
        self.default_sampling = chat.default_sampling
        self._model, self._chat, self._dispatcher, self._encoders = model, chat, dispatcher, encoders
        self._compiler = Compiler(model.tokenizer, chat.vocab_size, chat.eos, chat.call_format)

    async def count(self, request: Request, request_id: str) -> Prompt:
        outline = await asyncio.to_thread(self._chat.prompts.outline, request)
        with contextlib.closing(MediaFeed(self._encoders, request.media(), request_id)) as feed:
            return await self._build(request, outline, feed)

    async def generate(self, request: Request, account: Account) -> AsyncGenerator[Accepted | Delta | Finished, None]:
        """Closing the generator, or cancelling its reader, stops the work in both services."""
        self._check_tokens(stop_token_ids=request.stopping.token_ids, logit_bias=request.sampling.logit_bias)
        outline = await asyncio.to_thread(self._chat.prompts.outline, request)
        guides = await self._compiler.guides(request) if is_guided(request) else [None] * request.choices
        with contextlib.closing(
            MediaFeed(self._encoders, request.media(), account.request_id, account.add_range)
        ) as feed:
            prompt = await self._build(request, outline, feed)
            choices = await self._choices(request, prompt, feed, guides)
            job = choices[0].job
            account.accept(prompt.usage())
            try:
                async with self._dispatcher.running(job, prompt, feed, account) as batches:
                    yield Accepted(account.usage)
                    async for batch in batches:
                        for index, tokens in _by_choice(batch).items():
                            account.update(account.usage.with_more(len(tokens)))
                            delta = choices[index].delta(tokens)
                            if request.continuous_usage:
                                delta.usage = _usage(prompt, job, account.usage.completion_tokens)
                            yield delta
            finally:
                account.update(_usage(prompt, job, sum(choice.job.answer.length for choice in choices)))
        reasons = [choice.ending for choice in choices]
        media = [dataclasses.replace(m.report, cache=_OUTCOMES[feed.cached.get(i)]) for i, m in enumerate(prompt.media)]
        yield Finished(reasons, account.usage, media, account.close("length" if "length" in reasons else "stop"))

    def _check_tokens(self, **fields: Collection[int]) -> None:
        size = self._chat.vocab_size
        for param, tokens in fields.items():
            known = len(tokens) <= _MAX_LISTED_TOKENS and all(token < size for token in tokens)
            require(known, param, f"at most {_MAX_LISTED_TOKENS} tokens below {size}")

    async def _build(self, request: Request, outline: Outline, feed: MediaFeed) -> Prompt:
        if originals := [description.size for description in await feed.describe()]:
            return await asyncio.to_thread(self._chat.prompts.build, request, outline, originals)
        return Prompt(outline.tokens)

    async def _choices(
        self, request: Request, prompt: Prompt, feed: MediaFeed, guides: Sequence[GrammarGuide | None]
    ) -> list[Choice]:
        """The first one's job has the others as its forks."""
        spell = None if request.top_logprobs is None else await self._compiler.speller()
        states = [
            SamplerState(self._sampling(request, index), prompt.tokens, guide, request.top_logprobs)
            for index, guide in enumerate(guides)
        ]
        # Choices share blocks through the prefix cache. Where that is off, no other request may find them.
        salt = request.cache_salt if self._model.engine.scheduler.limits.prefix_caching else secrets.token_hex()
        job = self._dispatcher.job(prompt, feed, states[0], self._answer(request.stopping, prompt), salt)
        job.forks = [
            Job(job.sequence.fork(), state, self._answer(request.stopping, prompt), job.layout, choice=index)
            for index, state in enumerate(states[1:], 1)
        ]
        form, names = self._chat.call_format, {tool.name for tool in request.tools.allowed}
        return [
            Choice(each, guide, CallParser(form, names) if names else None, spell)
            for each, guide in zip((job, *job.forks), guides, strict=True)
        ]

    def _sampling(self, request: Request, choice: int) -> SamplingParams:
        sampling, tools = request.sampling, request.tools
        if choice and sampling.seed is not None:
            sampling = dataclasses.replace(sampling, seed=sampling.seed + choice)
        opener = self._model.tokenizer.control_id(self._chat.call_format.opener)
        if tools.offered and not tools.allowed and opener is not None:
            sampling = dataclasses.replace(sampling, logit_bias={**sampling.logit_bias, opener: -100})
        return sampling

    def _answer(self, stopping: Stopping, prompt: Prompt) -> Answer:
        chat, room = self._chat, self._model.limits.context(prompt.layout.cross_len) - len(prompt.tokens)
        max_tokens = min(room, stopping.max_tokens or max(chat.default_max_tokens or room, stopping.min_tokens))
        return Answer(self._model.tokenizer, prompt.tokens, stopping, chat.eos, max_tokens)


def _usage(prompt: Prompt, job: Job, completion_tokens: int) -> Usage:
    return prompt.usage(job.sequence.cached_tokens or 0, completion_tokens)


def _by_choice(tokens: Iterable[Token]) -> dict[int, list[Token]]:
    groups: dict[int, list[Token]] = {}
    for token in tokens:
        groups.setdefault(token.choice, []).append(token)
    return groups
