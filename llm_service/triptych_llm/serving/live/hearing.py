"""Hears one item in passes, each of which transcribes its current window as a file."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from triptych_common.errors import RequestError
from triptych_llm.request import WordTimes
from triptych_llm.serving.live.agreement import StableText
from triptych_llm.serving.live.audio import FRAME_S
from triptych_llm.serving.live.changes import Changes
from triptych_llm.serving.live.events import ItemText
from triptych_llm.serving.live.host import Host
from triptych_llm.serving.live.item import Item
from triptych_llm.serving.speech.events import Segment, Transcript, Word, compression_ratio

_WINDOW_S = 28
_PARTIAL_EVERY_S = 1.0
_LOOP_RATIO = 2.4  # A pass with one try may loop, and so may the next, in the same words.
# In shares of a full window: its text stands up to the first, and it is cut between the other two. The words in between
# are forced on the next pass, so a cut that misses the gap between two words neither loses nor repeats one.
_SETTLED_SHARE = 0.9
_CUT_SHARES = (0.5, 0.75)
_CUT_WEIGHTS = np.hanning(15)  # A cut is judged with its neighbouring frames, since a word has brief silences too.


class Heard(NamedTuple):
    """A transcript, with its words if they were asked for."""

    transcript: Transcript
    words: Sequence[Word]


class Hearing:
    """An item needs a pass for each full window, and one at its end. Others only bring its text sooner."""

    def __init__(
        self, item: Item, language: str, host: Host, changes: Changes, emit: Callable[[ItemText], None]
    ) -> None:
        """`language` is that of the session so far."""
        self._item = item
        self._language = language
        self._host = host
        self._changes = changes
        self._emit = emit
        self._format = item.options.format
        self._window_s = min(_WINDOW_S, item.meter.prompt_s or _WINDOW_S)
        self._stable = StableText()
        self._words: list[Word] = []  # Of the audio that has been dropped.
        self._is_truncated = False
        self._tried_bytes = 0  # The item's size at the last pass that could be done without.
        self._rests_until = 0.0
        self._at_pause: tuple[int, Heard | None] = (0, None)  # The item's size at its last pause, and that pass.

    async def run(self) -> Heard:
        """Follows the item to its end. The times of the words are the session's."""
        item = self._item
        while True:
            await self._changes.until(lambda: self._is_pressed() or item.committed_at or self._wants_early_pass())
            if item.error:
                raise item.error
            if self._is_pressed():
                await self._move_window()
            elif item.committed_at:
                return await self._finish()
            else:
                with contextlib.suppress(RequestError):  # If it lasts, a pass that is needed meets it too.
                    await self._hear_early()

    def _is_pressed(self) -> bool:
        """Whether the item has failed, or has outgrown its window."""
        return bool(self._item.error) or len(self._item.audio) > self._format.size_bytes(self._window_s)

    def _wants_early_pass(self) -> bool:
        item = self._item
        if self._host.is_loaded():
            return False
        if item.is_paused:
            return item.size_bytes != self._at_pause[0]
        has_news = item.voiced_bytes - self._tried_bytes >= self._format.size_bytes(_PARTIAL_EVERY_S)
        return has_news and time.perf_counter() >= self._rests_until

    async def _hear_early(self) -> None:
        """A pass while the item is open. One at a pause is the final one, if the turn ends there.

        Any other gives way as soon as a pass is needed. They take at most half of the time, so load spaces them out.
        """
        item = self._item
        size_bytes = self._tried_bytes = item.size_bytes
        if is_final := item.is_paused:
            self._at_pause = size_bytes, None

        def is_in_the_way() -> bool:
            would_stand = is_final and item.size_bytes == size_bytes
            return self._is_pressed() or (bool(item.is_paused or item.committed_at) and not would_stand)

        word_times = item.options.request.word_times if is_final else None
        task = asyncio.create_task(self._hear(item.audio[:], word_times, is_unfinished=not is_final))
        task.add_done_callback(lambda _: self._changes.notify())
        try:
            await self._changes.until(lambda: task.done() or is_in_the_way())
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if task.cancelled():
            return
        transcript = (heard := task.result()).transcript
        self._rests_until = time.perf_counter() + transcript.timings.total_s
        if is_final:
            self._at_pause = size_bytes, heard
        if not transcript.truncated and compression_ratio(transcript.text) < _LOOP_RATIO:
            self._stable.agree(transcript.text)
            self._tell(transcript)

    async def _move_window(self) -> None:
        """Settles most of a full window's text, and drops the audio before its quietest late moment."""
        item = self._item
        audio = item.audio[: self._format.size_bytes(self._window_s)]
        transcript, words = await self._hear(audio, item.options.request.word_times or "aligned or estimated")
        cut_bytes = await asyncio.to_thread(self._quietest, audio)
        cut_s = self._format.duration_s(cut_bytes)
        dropped = _before(words, cut_s)
        self._stable.settle(_text_of(_before(words, _SETTLED_SHARE * self._window_s)))
        self._stable.trim(len(_text_of(dropped) if len(dropped) < len(words) else self._stable.said))
        self._is_truncated |= transcript.truncated
        if item.options.request.word_times:
            self._words += self._placed([dataclasses.replace(each, end_s=min(each.end_s, cut_s)) for each in dropped])
        item.drop(cut_bytes)
        self._tell(transcript)
        self._changes.notify()

    async def _finish(self) -> Heard:
        item = self._item
        size_bytes, heard = self._at_pause
        if not (heard and size_bytes == item.size_bytes):
            heard = await self._hear(item.audio, item.options.request.word_times)
        self._stable.settle(heard.transcript.text)
        self._tell(heard.transcript)
        transcript = dataclasses.replace(
            heard.transcript,
            text=item.text,
            language=self._language if item.text else heard.transcript.language,
            usage=item.usage,
            truncated=self._is_truncated or heard.transcript.truncated,
        )
        return Heard(transcript, [*self._words, *self._placed(heard.words)])

    async def _hear(self, audio: bytearray, word_times: WordTimes | None, is_unfinished: bool = False) -> Heard:
        request = dataclasses.replace(
            self._item.options.request_for(audio),
            word_times=word_times,
            usual_language=self._language,
            said=self._stable.said,
            is_unfinished=is_unfinished,
        )
        async with contextlib.aclosing(self._host.transcribe(request)) as events:
            *earlier, transcript = [event async for event in events]
        assert isinstance(transcript, Transcript)
        return Heard(transcript, [word for each in earlier if isinstance(each, Segment) for word in each.words])

    def _tell(self, transcript: Transcript) -> None:
        """Passes on any text that this pass has settled. Only such a pass decides the language."""
        item = self._item
        if (new := self._stable.text[len(item.text) :]) and not item.error:
            self._language = transcript.language
            item.text += new
            item.usage = item.meter.usage(item.size_bytes, item.text)
            self._emit(ItemText(new, item.usage))

    def _quietest(self, window: bytearray) -> int:
        loudness = np.convolve(self._format.levels(window), _CUT_WEIGHTS, "same")
        first, end = (round(share * self._window_s / FRAME_S) for share in _CUT_SHARES)
        return (end - 1 - int(loudness[first:end][::-1].argmin())) * self._format.frame_bytes

    def _placed(self, words: Sequence[Word]) -> list[Word]:
        start_s = self._item.audio_start_s
        return [Word(each.text, start_s + each.start_s, start_s + each.end_s) for each in words]


def _before(words: Sequence[Word], moment_s: float) -> list[Word]:
    return [each for each in words if (each.start_s + each.end_s) / 2 < moment_s]


def _text_of(words: Sequence[Word]) -> str:
    return "".join(each.text for each in words).lstrip()
