"""The engine as the event loop sees it. The core runs on its own thread, with one queue of commands leading to it."""

import asyncio
import contextlib
import queue
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from triptych_common.errors import Unavailable
from triptych_llm.encoder.session import MediaSession
from triptych_llm.engine.core import EngineCore, EngineOutputs
from triptych_llm.engine.core_sharing import CoreSharing
from triptych_llm.engine.outbox import Outbox
from triptych_llm.engine.sequence_state import SequenceState, TokenOutput
from triptych_llm.scheduler.encoder_inputs import EmbeddingRange, EncoderRequest
from triptych_llm.telemetry.request_stats import RequestStats

_MOST_TOKENS_AT_ONCE = 1024  # With their log probabilities, they stay within gRPC's default message limit.
_LAST_WORDS_S = 0.25  # For the open requests of a failed engine to write their usage lines and their errors.


class EngineLoad(NamedTuple):
    num_running: int
    num_waiting: int
    num_free_blocks: int
    cache_usage: float


@dataclass
class _OpenRequest:
    """The event loop's side of a request that is in the engine."""

    media: MediaSession
    stats: RequestStats
    outputs: asyncio.Queue[TokenOutput | Exception] = field(default_factory=asyncio.Queue)
    fetches: list[asyncio.Task[None]] = field(default_factory=list)


class AsyncEngine:
    """Runs requests on an EngineCore, and fetches their embeddings when the scheduler asks for them.

    `run` is the engine's thread. All else is for the event loop.
    """

    def __init__(
        self,
        core: EngineCore,
        encoder_competes: Callable[[], bool],
        shares_cores: Callable[[], bool] = lambda: False,
        on_gpu: bool = False,
    ) -> None:
        """The two functions are those of CoreSharing."""
        self.config = core.scheduler.config
        self.step_times = core.worker.step_times
        self.shared_step_times = core.worker.shared_step_times
        self._core = core
        self._sharing = CoreSharing(core, encoder_competes, shares_cores)
        loop = asyncio.get_running_loop()
        self._outbox = Outbox(lambda outputs: loop.call_soon_threadsafe(self._route, outputs), holds=on_gpu)
        core.on_launch = self._outbox.note_launch
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None stops the engine.
        self._requests: dict[SequenceState, _OpenRequest] = {}

    @contextlib.asynccontextmanager
    async def generate(
        self, sequence: SequenceState, media: MediaSession, stats: RequestStats
    ) -> AsyncIterator[AsyncIterator[list[TokenOutput]]]:
        """Gives the tokens of a sequence and its forks. A reader that falls behind the engine gets several at once.

        Leaving the block, for whatever reason, frees their blocks and stops their fetches.
        """
        request = _OpenRequest(media, stats)
        sequences = sequence.with_forks
        self._requests |= dict.fromkeys(sequences, request)
        self._commands.put(partial(self._core.add, sequence))
        try:
            yield _until_finished(request.outputs, len(sequences))
        finally:
            self._commands.put(partial(self._core.abort, sequence))
            for each in sequences:
                del self._requests[each]
            stats.add_sequences([each.times for each in sequences], sum(each.num_preemptions for each in sequences))
            for task in request.fetches:
                task.cancel()
            await asyncio.gather(*request.fetches, return_exceptions=True)

    def forget(self, sequence: SequenceState) -> None:
        """Takes a sequence that has ended out of the prefix cache, so that its memory is the next to be used."""
        self._commands.put(lambda: self._core.scheduler.cache.withdraw(sequence, len(sequence.token_ids)))

    def load(self) -> EngineLoad:
        """It reads only lengths, which is safe while the engine's thread runs."""
        scheduler = self._core.scheduler
        cache = scheduler.cache
        return EngineLoad(len(scheduler.running), len(scheduler.waiting), cache.pool.num_free, cache.usage)

    def stop(self) -> None:
        self._commands.put(None)

    def _route(self, outputs: EngineOutputs) -> None:
        """Passes each output to its request. A fetch starts here, so that it never waits for a slow reader."""
        for sequence, output in outputs:
            if not (request := self._requests.get(sequence)):
                continue
            if isinstance(output, EncoderRequest):
                request.fetches += (asyncio.create_task(self._fetch(request, sequence, each)) for each in output.ranges)
                continue
            if isinstance(output, TokenOutput):
                request.stats.add_token_gap(output.gap_s)
            request.outputs.put_nowait(output)

    async def _fetch(self, request: _OpenRequest, sequence: SequenceState, wanted: EmbeddingRange) -> None:
        """Streams embeddings from an encoder to the core."""
        try:
            async for start, embeddings in request.media.fetch(wanted):
                self._commands.put(partial(self._core.add_embeddings, sequence, wanted.item, start, embeddings))
        except Exception as error:
            request.outputs.put_nowait(error)

    def run(self) -> None:
        """Steps the core until `stop`. If the core fails, it ends the open requests, and then raises."""
        try:
            self._step_until_stopped()
        except Exception:
            error = Unavailable("The LLM service's engine has failed, and the service is stopping.")
            self._outbox.put([(sequence, error.anew()) for sequence in self._requests.copy()])
            self._outbox.flush()
            time.sleep(_LAST_WORDS_S)
            raise

    def _step_until_stopped(self) -> None:
        """With nothing to do it sleeps, and leaves the cores to others."""
        wait_s: float | None = None
        while self._run_commands(wait_s):
            self._sharing.before_step()
            started = time.perf_counter()
            had_work = self._core.step(self._outbox.put, self._sharing.postpones)
            wait_s = self._sharing.pause_s(time.perf_counter() - started) if had_work else None
            if wait_s != 0:
                self._outbox.flush()

    def _run_commands(self, wait_s: float | None) -> bool:
        """Runs all queued commands, after waiting up to `wait_s` for the first. False if it is told to stop."""
        while True:
            try:
                command = self._commands.get(timeout=wait_s)
            except queue.Empty:
                return True
            if command is None:
                return False
            command()
            wait_s = self._sharing.linger_s()


async def _until_finished(
    outputs: asyncio.Queue[TokenOutput | Exception], num_sequences: int
) -> AsyncIterator[list[TokenOutput]]:
    while True:
        batch = [await outputs.get()]
        batch += (outputs.get_nowait() for _ in range(min(outputs.qsize(), _MOST_TOKENS_AT_ONCE - 1)))
        if tokens := [each for each in batch if isinstance(each, TokenOutput)]:
            yield tokens
            num_sequences -= sum(token.finish_reason is not None for token in tokens)
            if not num_sequences:
                return
        if error := next((each for each in batch if isinstance(each, Exception)), None):
            raise error
