"""A live session: divides its audio into items, and answers them in order."""

import asyncio
import dataclasses
import functools
import itertools
import time
from collections import deque

from triptych_common.errors import InvalidRequest, RequestError
from triptych_llm.serving.live import events
from triptych_llm.serving.live.changes import Changes
from triptych_llm.serving.live.events import LiveEvent, Progress
from triptych_llm.serving.live.hearing import Hearing
from triptych_llm.serving.live.host import Host
from triptych_llm.serving.live.input_buffer import InputBuffer
from triptych_llm.serving.live.item import Item
from triptych_llm.serving.live.meter import Meter
from triptych_llm.serving.live.options import LiveOptions, TurnDetection
from triptych_llm.serving.live.turns import Turn, TurnDetector
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import Timings

# With more than any of these, the session has no room.
_MOST_ITEMS = 3
_MOST_AUDIO_S = 60  # Well over a window, since only an item that has more than that drops any before its commit.
_MOST_EVENTS = 64

_PROGRESS_EVERY_S = 1.0


class LiveSession:
    """One task gives it the caller's messages, and another takes its events. Each item gets a task in `tasks`."""

    def __init__(self, host: Host, tasks: asyncio.TaskGroup, options: LiveOptions, meter: Meter) -> None:
        self._host = host
        self._tasks = tasks
        self._options = options
        self._meter = meter
        self._changes = Changes()
        self._events: deque[tuple[int, LiveEvent]] = deque([(0, events.Accepted())])
        self._numbers = itertools.count(1)
        self._items: dict[Item, asyncio.Task[None]] = {}  # Those that have not ended, in order.
        self._open: Item | None = None  # The last of them, until it is committed.
        self._is_closed = False
        self._language = ""
        self._settled = Progress(0, 0.0)
        self._begin_audio(self._settled)

    async def next_event(self) -> tuple[int, LiveEvent] | None:
        """With the number of its item, or else zero. None once a closed session has answered all."""
        await self._changes.until(lambda: self._events or (self._is_closed and not self._items))
        self._changes.notify()
        return self._events.popleft() if self._events else None

    async def until_room(self) -> None:
        """Waits while too much is unanswered or unread."""
        await self._changes.until(self._has_room)

    async def until_pause(self) -> None:
        """Waits for a moment at which `close` would cut no word."""
        await self._changes.until(lambda: not self._open or self._open.is_paused)

    def configure(self, options: LiveOptions, meter: Meter) -> None:
        """An open item ends here if the format changes, or turn detection begins."""
        has_new_format = options.format != self._options.format
        if self._open and (has_new_format or (options.turn_detection and not self._options.turn_detection)):
            self._commit(self._open, self._buffer.end, is_detected=True)
        self._options = options
        self._meter = meter
        self._detector.options = options.turn_detection or TurnDetection()
        if has_new_format:
            self._discard(self._buffer.start + len(self._buffer.audio))
            self._begin_audio(self._buffer.place)
        self._emit(0, events.Accepted())

    async def append(self, audio: bytes) -> None:
        """Takes it as there is room. Raises QueueFull, and takes none of it, if the service holds too much."""
        self._host.hold_bytes(len(audio))
        start = 0
        while step := audio[start : start + self._detector.wanted_bytes]:
            start += len(step)
            self._buffer.audio += step
            self._follow(self._detector.add(step))
            await asyncio.sleep(0)  # A message may hold an hour of audio.
            await self.until_room()

    def commit(self) -> None:
        if self._open or self._buffer.end > self._buffer.start:
            self._commit(self._open or self._start_item(self._buffer.start), self._buffer.end, is_detected=False)
        else:
            self.refuse(InvalidRequest("There is no audio to commit."))

    def clear(self) -> None:
        item, self._open = self._open, None
        self._discard(self._buffer.end)
        self._detector.restart(self._buffer.start)
        self._emit(item.number if item else 0, events.Cleared())
        if item:
            self._items[item].cancel()
            self._forget(item)

    def refuse(self, error: RequestError) -> None:
        self._emit(0, events.Refused(error.anew()))

    def end_audio(self) -> None:
        """No more will come: what is left is committed, unless turn detection finds no voice in it."""
        if not self._open and self._options.turn_detection and (start := self._detector.last_start()) is not None:
            self._start_item(start)
        if item := self._open:
            self._commit(item, self._buffer.start if item.is_paused else self._buffer.end, is_detected=False)
        self._discard(self._buffer.start + len(self._buffer.audio))

    def close(self) -> None:
        """Commits an open item as it is. Audio that is in no item stays unsettled, for another replica to hear."""
        if self._open:
            self._commit(self._open, self._buffer.start, is_detected=True)
        self._is_closed = True
        self._report_progress()
        self._changes.notify()

    def _begin_audio(self, origin: Progress) -> None:
        """Turns are also found where they end no item, since they say when a pass is worth making."""
        options = self._options
        self._buffer = InputBuffer(options.format, origin)
        self._detector = TurnDetector(options.format, origin.size_bytes, options.turn_detection or TurnDetection())

    def _has_room(self) -> bool:
        audio_s = sum(item.options.format.duration_s(len(item.audio)) for item in self._items)
        return len(self._items) <= _MOST_ITEMS and audio_s <= _MOST_AUDIO_S and len(self._events) <= _MOST_EVENTS

    def _follow(self, turn: Turn | None) -> None:
        """Moves the buffer's audio to where it belongs, as far as that is known."""
        buffer = self._buffer
        if not self._options.turn_detection:
            if buffer.end > buffer.start:
                item = self._open or self._start_item(buffer.start)
                item.extend(buffer.take(buffer.end))
                item.is_paused = False
                if turn and not turn.is_paused:
                    item.voiced_bytes = item.size_bytes
                elif turn and turn.is_over:
                    item.turn_ends.append(turn.end - item.start.size_bytes)
        elif turn:
            item = self._open or self._start_item(turn.start)
            item.extend(buffer.take(turn.end))
            item.is_paused = turn.is_paused
            item.voiced_bytes = item.size_bytes
            if turn.is_over:
                self._commit(item, turn.end, is_detected=True)
        elif not self._open:
            self._discard(self._detector.first_needed)
            self._report_progress(_PROGRESS_EVERY_S)
        self._changes.notify()

    def _start_item(self, position: int) -> Item:
        self._discard(position)
        item = Item(next(self._numbers), self._buffer.place, self._options, self._meter, self._host.hold_bytes)
        self._open = item
        self._items[item] = self._tasks.create_task(self._answer(item))
        self._emit(item.number, events.ItemStarted(item.start.duration_s, item.usage_id))
        return item

    def _commit(self, item: Item, position: int, is_detected: bool) -> None:
        item.extend(self._buffer.take(position))
        item.committed_at = time.perf_counter()
        self._open = None
        self._detector.restart(self._buffer.start)
        if not item.error:
            item.usage = item.meter.usage(item.size_bytes, item.text)
        usage = dataclasses.replace(item.usage, completion_tokens=0)
        self._emit(item.number, events.ItemCommitted(self._buffer.place.duration_s, is_detected, usage))

    def _discard(self, position: int) -> None:
        self._host.hold_bytes(-len(self._buffer.take(position)))

    async def _answer(self, item: Item) -> None:
        last: LiveEvent
        try:
            with self._host.admit(item.usage_id, item.options.user) as stats:
                last = await self._hear(item, stats)
        except RequestError as error:
            item.fail(error)
            self._changes.notify()
            last = events.ItemFailed(error.anew())
        await self._host.logged()
        await self._changes.until(lambda: item.committed_at and self._is_first(item))
        self._emit(item.number, last)
        self._forget(item)

    async def _hear(self, item: Item, stats: RequestStats) -> events.ItemCompleted:
        emit = functools.partial(self._emit, item.number)
        try:
            await self._changes.until(lambda: self._is_first(item))
            transcript, words = await Hearing(item, self._language, self._host, self._changes, emit).run()
        except RequestError as error:
            item.fail(error)
            raise
        finally:
            stats.update(item.usage)
        if transcript.text:
            self._language = transcript.language
        timings = _with_wait(transcript.timings, time.perf_counter() - item.committed_at)
        stats.close("length" if transcript.truncated else "stop", timings)
        return events.ItemCompleted(dataclasses.replace(transcript, timings=timings), words)

    def _is_first(self, item: Item) -> bool:
        return item is next(iter(self._items))

    def _forget(self, item: Item) -> None:
        item.drop(len(item.audio))
        del self._items[item]
        self._report_progress()
        self._changes.notify()

    def _report_progress(self, least_s: float = 0.0) -> None:
        settled = next((item.start for item in self._items), self._buffer.place)
        if settled != self._settled and settled.duration_s - self._settled.duration_s >= least_s:
            self._settled = settled
            self._emit(0, settled)

    def _emit(self, number: int, event: LiveEvent) -> None:
        self._events.append((number, event))
        self._changes.notify()


def _with_wait(last_pass: Timings, since_commit_s: float) -> Timings:
    """An item's timings: those of its last pass, after a wait in the queue if that began after the commit."""
    wait_s = max(0.0, since_commit_s - last_pass.total_s)
    later = {name: getattr(last_pass, name) + wait_s for name in ("queue_s", "first_token_s", "total_s")}
    return dataclasses.replace(last_pass, **later)
