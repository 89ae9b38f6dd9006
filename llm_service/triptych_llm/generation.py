"""A request's path through the service, from validated input to its last event."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal

from triptych_common.errors import QueueFull
from triptych_llm.answer import Answer, FinishReason
from triptych_llm.encoder_client import EncoderPool, RangeCost
from triptych_llm.engine import Event, Job, RowsWanted, Token
from triptych_llm.engine_loop import EngineLoop
from triptych_llm.execution.sampler import SamplerState
from triptych_llm.loading import LoadedModel
from triptych_llm.media_feed import MediaFeed
from triptych_llm.prompt.builder import Prompt
from triptych_llm.request import Request, require
from triptych_llm.scheduling.media import MediaSlots, RowRange
from triptych_llm.scheduling.sequence import Sequence
from triptych_llm.usage import MediaReport, Timings, Usage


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
    def __init__(self, model: LoadedModel, engine: EngineLoop, encoders: EncoderPool, max_queued: int) -> None:
        self._model, self._engine, self._encoders, self._max_queued = model, engine, encoders, max_queued
        self._open_requests = 0

    async def count(self, request: Request) -> Prompt:
        with contextlib.closing(MediaFeed(self._encoders, request)) as feed:
            return await self._prepare(request, feed)

    async def generate(self, request: Request) -> AsyncGenerator[Accepted | Delta | Finished, None]:
        """Closing the generator, or cancelling its reader, stops the work in both services."""
        arrived_at, scheduler = time.perf_counter(), self._model.engine.scheduler
        unscheduled = self._open_requests - max(len(scheduler.running), scheduler.limits.max_seqs)
        if max(len(scheduler.waiting), unscheduled) >= self._max_queued:
            raise QueueFull(f"{self._max_queued} requests are waiting already (--max-num-queued-reqs).")
        self._open_requests += 1
        try:
            with contextlib.closing(MediaFeed(self._encoders, request)) as feed:
                prompt = await self._prepare(request, feed)
                job, accepted_at = self._job(request, prompt, feed), time.perf_counter()
                async with contextlib.aclosing(self._answer(job, prompt, feed)) as events:
                    async for event in events:
                        yield event
            yield _finished(job, prompt, feed.costs, arrived_at, accepted_at)
        finally:
            self._open_requests -= 1

    async def _prepare(self, request: Request, feed: MediaFeed) -> Prompt:
        prompts = self._model.prompts
        outline = await asyncio.to_thread(prompts.outline, request)
        return prompts.build(request, outline, await feed.describe())

    def _job(self, request: Request, prompt: Prompt, feed: MediaFeed) -> Job:
        model, limits, stopping = self._model, self._model.prompts.limits, request.stopping
        known = all(token < limits.vocab_size for token in stopping.token_ids)
        require(known, "stop_token_ids", f"tokens below {limits.vocab_size}")
        room = limits.max_model_len - len(prompt.tokens)
        max_tokens = min(room, stopping.max_tokens or max(model.default_max_tokens or room, stopping.min_tokens))
        slots = [
            MediaSlots(digest + b"%dx%d" % item.size, item.places)
            for digest, item in zip(feed.digests, prompt.media, strict=True)
        ]
        return Job(
            Sequence(prompt.tokens, slots, request.cache_salt),
            SamplerState(request.sampling, prompt.tokens),
            Answer(model.tokenizer, prompt.tokens, stopping, model.eos, max_tokens),
        )

    async def _answer(self, job: Job, prompt: Prompt, feed: MediaFeed) -> AsyncGenerator[Accepted | Delta, None]:
        """The engine never waits for the reader. One that falls behind gets several tokens in a delta."""
        inbox: asyncio.Queue[Token | Exception] = asyncio.Queue()
        fetches: list[asyncio.Task[None]] = []

        async def fetch(ranges: list[RowRange]) -> None:
            try:
                await feed.fetch(
                    ranges, [item.size for item in prompt.media], functools.partial(self._engine.deliver, job)
                )
            except Exception as error:
                inbox.put_nowait(error)

        def on_event(event: Event) -> None:
            if isinstance(event, RowsWanted):
                fetches.append(asyncio.create_task(fetch(event.ranges)))
            else:
                inbox.put_nowait(event)

        try:
            with self._engine.running(job, on_event):
                yield Accepted(prompt.usage())
                while True:
                    tokens = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
                    if good := [token for token in tokens if isinstance(token, Token)]:
                        yield Delta("".join(token.text for token in good), [token.id for token in good])
                        if good[-1].last:
                            break
                    if error := next((token for token in tokens if isinstance(token, Exception)), None):
                        raise error
            await asyncio.gather(*fetches)  # A range's cost follows its last rows.
        finally:
            for task in fetches:
                task.cancel()
            await asyncio.gather(*fetches, return_exceptions=True)


def _finished(job: Job, prompt: Prompt, costs: dict[int, RangeCost], arrived_at: float, accepted_at: float) -> Finished:
    assert job.answer.finish_reason
    usage = dataclasses.replace(
        prompt.usage(), cached_tokens=job.sequence.cached_tokens or 0, completion_tokens=job.answer.length
    )
    media = [dataclasses.replace(item.report, cache=_outcome(costs.get(i))) for i, item in enumerate(prompt.media)]
    timings = Timings(
        preprocess_s=accepted_at - arrived_at + sum(cost.preprocess_s for cost in costs.values()),
        encode_s=sum(cost.encode_s for cost in costs.values()),
        queue_s=job.admitted_at - accepted_at,
        prefill_s=job.prefill_s,
        decode_s=job.last_token_at - job.first_token_at,
        first_token_s=job.first_token_at - arrived_at,
        total_s=job.last_token_at - arrived_at,
    )
    return Finished(job.answer.finish_reason, usage, media, timings)


def _outcome(cost: RangeCost | None) -> Literal["miss", "embedding", "kv"]:
    if cost is None:
        return "kv"
    return "embedding" if cost.cached else "miss"
