"""Runs the engine on its own thread. Commands go in through one queue, and events come out once a step."""

import asyncio
import contextlib
import functools
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from torch import Tensor

from triptych_llm.engine.core import Engine, Event, Events, Job

Listener = Callable[[Job, Event], None]

_REST_STEPS, _LONGEST_REST_S = 6, 0.25


class EngineLoop:
    """`run` is for the engine's thread, and all else for the event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Job, Listener] = {}

    @contextlib.contextmanager
    def running(self, job: Job, listener: Listener) -> Iterator[None]:
        """Leaving the block, for whatever reason, frees the blocks of the job and its forks."""
        jobs = job, *job.forks  # In this order, so that none is added after its removal.
        self._listeners |= dict.fromkeys(jobs, listener)
        self._commands.put(functools.partial(self._engine.add, job))
        try:
            yield
        finally:
            for each in jobs:
                del self._listeners[each]
                self._commands.put(functools.partial(self._engine.remove, each))

    def deliver(self, job: Job, item: int, start: int, embeddings: Tensor) -> None:
        self._commands.put(functools.partial(self._engine.deliver, job, item, start, embeddings))

    async def call(self, work: Callable[[], None]) -> None:
        """Runs it between two steps."""
        done: Future[None] = Future()

        def command() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    work()
                    done.set_result(None)
                except Exception as error:
                    done.set_exception(error)

        self._commands.put(command)
        await asyncio.wrap_future(done)

    def stop(self) -> None:
        self._commands.put(None)

    def run(self) -> None:
        idle = True
        while True:
            while idle or not self._commands.empty():  # When idle it sleeps here, and leaves the cores to others.
                if (command := self._commands.get()) is None:
                    return
                command()
                idle = False
            step, row_requests = self._engine.choose()
            self._emit(row_requests)
            if step.work:
                started = time.perf_counter()
                self._emit(self._engine.run(step))
                if self._engine.starves_tower(step):
                    time.sleep(min(_LONGEST_REST_S, _REST_STEPS * (time.perf_counter() - started)))
            idle = not step.work

    def _emit(self, events: Events) -> None:
        if events:
            self._loop.call_soon_threadsafe(self._dispatch, events)

    def _dispatch(self, events: Events) -> None:
        for job, event in events:
            if listener := self._listeners.get(job):
                listener(job, event)
