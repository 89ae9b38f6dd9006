"""A request's path through the service, from validated input to its last event."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal

from triptych_llm.account import Account
from triptych_llm.answer import Answer, FinishReason
from triptych_llm.dispatch import Dispatcher
from triptych_llm.encoder_client import EncoderPool
from triptych_llm.execution.sampler import SamplerState
from triptych_llm.loading import Chat, LoadedModel
from triptych_llm.media_feed import MediaFeed
from triptych_llm.prompt.prompt import Prompt
from triptych_llm.request import Request, Stopping, require
from triptych_llm.usage import MediaReport, Timings, Usage

_OUTCOMES: dict[bool | None, Literal["miss", "embedding", "kv"]] = {False: "miss", True: "embedding", None: "kv"}


@dataclass(frozen=True)
class Accepted:
    usage: Usage


@dataclass(frozen=True)
class Delta:
    text: str
    token_ids: list[int]


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    usage: Usage
    media: list[MediaReport]
    timings: Timings


class Generator:
    def __init__(self, model: LoadedModel, chat: Chat, dispatcher: Dispatcher, encoders: EncoderPool) -> None:
        self.default_sampling = chat.default_sampling
        self._model, self._chat, self._dispatcher, self._encoders = model, chat, dispatcher, encoders

    async def count(self, request: Request, request_id: str) -> Prompt:
        with contextlib.closing(MediaFeed(self._encoders, request.media(), request_id)) as feed:
            return await self._prepare(request, feed)

    async def generate(self, request: Request, account: Account) -> AsyncGenerator[Accepted | Delta | Finished, None]:
        """Closing the generator, or cancelling its reader, stops the work in both services."""
        with contextlib.closing(
            MediaFeed(self._encoders, request.media(), account.request_id, account.add_range)
        ) as feed:
            prompt = await self._prepare(request, feed)
            answer, sampler = self._answer(request.stopping, prompt), SamplerState(request.sampling, prompt.tokens)
            job = self._dispatcher.job(prompt, feed, sampler, answer, request.cache_salt)
            account.accept(prompt.usage())
            try:
                async with self._dispatcher.running(job, prompt, feed, account) as batches:
                    yield Accepted(account.usage)
                    async for tokens in batches:
                        account.update(account.usage.with_more(len(tokens)))
                        yield Delta("".join(token.text for token in tokens), [token.id for token in tokens])
            finally:
                account.update(prompt.usage(job.sequence.cached_tokens or 0, answer.length))
        assert answer.finish_reason
        media = [dataclasses.replace(m.report, cache=_OUTCOMES[feed.cached.get(i)]) for i, m in enumerate(prompt.media)]
        yield Finished(answer.finish_reason, account.usage, media, account.close(answer.finish_reason))

    async def _prepare(self, request: Request, feed: MediaFeed) -> Prompt:
        prompts = self._chat.prompts
        outline = await asyncio.to_thread(prompts.outline, request)
        if originals := [description.size for description in await feed.describe()]:
            return await asyncio.to_thread(prompts.build, request, outline, originals)
        return Prompt(outline.tokens)

    def _answer(self, stopping: Stopping, prompt: Prompt) -> Answer:
        limits, chat = self._model.limits, self._chat
        known = all(token < chat.vocab_size for token in stopping.token_ids)
        require(known, "stop_token_ids", f"tokens below {chat.vocab_size}")
        room = limits.context(prompt.layout.cross_len) - len(prompt.tokens)
        max_tokens = min(room, stopping.max_tokens or max(chat.default_max_tokens or room, stopping.min_tokens))
        return Answer(self._model.tokenizer, prompt.tokens, stopping, chat.eos, max_tokens)
