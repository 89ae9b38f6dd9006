"""Takes a prompt through the engine, and fetches its rows as the scheduler asks for them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

from triptych_llm.encoder.session import MediaFeed
from triptych_llm.engine.async_engine import EngineLoop
from triptych_llm.engine.core import Event, Job, RowsWanted, Token
from triptych_llm.engine.detokenizer import Answer
from triptych_llm.inputs.prompt import Prompt
from triptych_llm.scheduler.encoder_inputs import MediaSlots, RowRange
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.telemetry.request_stats import Account
from triptych_llm.worker.sampler import SamplerState

_MOST_AT_ONCE = 1024  # With their log probabilities, they stay within gRPC's default message limit.


class Dispatcher:
    def __init__(self, engine: EngineLoop, packing: int) -> None:
        self._engine, self._packing = engine, packing

    def job(self, prompt: Prompt, feed: MediaFeed, sampler: SamplerState, answer: Answer, salt: str = "") -> Job:
        slots = [MediaSlots(feed.key(number, item.size), item.places) for number, item in enumerate(prompt.media)]
        sequence = Sequence(prompt.tokens, slots, salt, prompt.layout.cross_len, self._packing)
        return Job(sequence, sampler, answer, prompt.layout)

    @contextlib.asynccontextmanager
    async def running(
        self, job: Job, prompt: Prompt, feed: MediaFeed, account: Account
    ) -> AsyncIterator[AsyncIterator[list[Token]]]:
        """Gives the tokens of the job and its forks. A reader that falls behind the engine gets several at once."""
        inbox: asyncio.Queue[Token | Exception] = asyncio.Queue()
        fetches: list[asyncio.Task[None]] = []
        sizes = [item.size for item in prompt.media]

        async def fetch(asker: Job, ranges: list[RowRange]) -> None:
            try:
                await feed.fetch(ranges, sizes, functools.partial(self._engine.deliver, asker))
            except Exception as error:
                inbox.put_nowait(error)

        def on_event(source: Job, event: Event) -> None:
            if isinstance(event, Token) and event.gap_s:
                account.metrics.inter_token.observe(event.gap_s)
            if isinstance(event, RowsWanted):
                fetches.append(asyncio.create_task(fetch(source, event.ranges)))
            else:
                inbox.put_nowait(event)

        try:
            with self._engine.running(job, on_event):
                yield _until_last(inbox, 1 + len(job.forks))
            await asyncio.gather(*fetches)  # A range's cost follows its last rows.
        finally:
            account.add_job(job)
            for task in fetches:
                task.cancel()
            await asyncio.gather(*fetches, return_exceptions=True)


async def _until_last(inbox: asyncio.Queue[Token | Exception], answers: int) -> AsyncIterator[list[Token]]:
    while True:
        events = [await inbox.get(), *(inbox.get_nowait() for _ in range(min(inbox.qsize(), _MOST_AT_ONCE - 1)))]
        if tokens := [event for event in events if isinstance(event, Token)]:
            yield tokens
            if not (answers := answers - sum(token.last for token in tokens)):
                return
        if error := next((event for event in events if isinstance(event, Exception)), None):
            raise error
