"""Hears one item in passes, each of which transcribes its current window as a file."""

import asyncio
import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from triptych_common.errors import RequestError
from triptych_llm.request import SpeechRequest, WordTimes
from triptych_llm.serving.live.agreement import StableText
from triptych_llm.serving.live.changes import Changes
from triptych_llm.serving.live.events import ItemText
from triptych_llm.serving.live.host import Host
from triptych_llm.serving.live.item import Item
from triptych_llm.serving.speech.events import Segment, Transcript, Word, compression_ratio

_WINDOW_S = 28
_LEAST_TURNS_S = 5  # Less is misheard without the speech around it.
_PARTIAL_EVERY_S = 1.0
_MOST_DOUBTS = 3  # After so many passes, there is enough speech to tell a change of language.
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
        self._spoken = Counter[str]()  # Characters, by language.
        self._is_truncated = False
        self._num_tokens = 0  # Of the dropped audio's text, counted as a file's is, with any timestamps.
        self._tried_bytes = 0  # The item's size at the last pass that could be done without.
        self._num_doubts = 0
        self._rests_until = 0.0
        self._at_pause: tuple[int, Heard | None] = (0, None)  # The item's size at its last pause, and that pass.

    async def run(self) -> Heard:
        """Follows the item to its end. The times of the words are the session's."""
        item = self._item
        while True:
            await self._changes.until(lambda: self._is_pressed() or item.committed_at or self._wants_early_pass())
            if item.error:
                raise item.error
            if item.committed_at and not self._is_pressed():
                return await self._finish()
            if size_bytes := self._whole_turns():
                await self._move_past_turns(size_bytes)
            elif self._is_pressed():
                await self._move_within_turn()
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
        request = self._request(item.audio, word_times)
        if not is_final:
            usual_language = "" if self._doubts_language() else self._language
            request = dataclasses.replace(request, is_unfinished=True, usual_language=usual_language)
        task = asyncio.create_task(self._hear(request))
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
        if self._doubts_language() and (is_final or transcript.language != self._language):
            self._num_doubts += not is_final
        elif not self._may_be_loop(transcript):
            self._stable.agree(transcript.text)
            self._tell(transcript)

    def _may_be_loop(self, transcript: Transcript) -> bool:
        is_repetitive = compression_ratio(transcript.text) >= _LOOP_RATIO
        return transcript.truncated or is_repetitive or not self._fits(transcript.text)

    def _fits(self, said: str) -> bool:
        return self._item.meter.fits_in_prompt(said, self._window_s)

    def _doubts_language(self) -> bool:
        """Whether the window may be in another language, and too short to show that surely.

        Words sent in the usual one would then fix it for the rest. So a pass counts only if it finds that one unaided.
        """
        is_open = not (self._stable.said or self._item.options.request.language)
        return is_open and bool(self._language) and self._num_doubts < _MOST_DOUBTS

    def _whole_turns(self) -> int:
        """The size of the window's turns that another has followed. Zero if they are too short to be heard alone."""
        item = self._item
        least, most = map(self._format.size_bytes, (_LEAST_TURNS_S, self._window_s))
        sizes = (end - item.dropped_bytes for end in item.turn_ends if end < item.voiced_bytes)
        return max((size for size in sizes if least <= size <= most), default=0)

    async def _move_past_turns(self, size_bytes: int) -> None:
        """No text is then forced on the next pass, which would hold it to one language."""
        item = self._item
        heard = await self._hear(self._request(item.audio[:size_bytes], item.options.request.word_times))
        self._stable.settle(heard.transcript.text)
        self._stable.trim(len(self._stable.said))
        self._num_doubts = 0
        self._drop(size_bytes, heard, heard.transcript.usage.completion_tokens)

    async def _move_within_turn(self) -> None:
        """Settles most of a full window's text, and drops the audio before its quietest late moment."""
        item = self._item
        audio = item.audio[: self._format.size_bytes(self._window_s)]
        word_times = item.options.request.word_times
        transcript, words = await self._hear(self._request(audio, word_times or "aligned or estimated"))
        cut_bytes = self._quietest(audio)
        cut_s = self._format.duration_s(cut_bytes)
        dropped = _before(words, cut_s)
        self._stable.settle(_text_of(_before(words, _SETTLED_SHARE * self._window_s)))
        self._stable.trim(len(_text_of(dropped) if len(dropped) < len(words) else self._stable.said))
        if not self._fits(self._stable.said):
            self._stable.trim(len(self._stable.said))
        num_tokens = transcript.usage.completion_tokens * len(dropped) // max(1, len(words))
        self._drop(cut_bytes, Heard(transcript, dropped if word_times else ()), num_tokens)

    def _drop(self, size_bytes: int, heard: Heard, num_tokens: int) -> None:
        """The start of the window, whose text is settled, goes. `heard` has its words."""
        item = self._item
        start_s = item.start.duration_s + self._format.duration_s(item.dropped_bytes)
        end_s = start_s + self._format.duration_s(size_bytes)
        self._words += (
            Word(each.text, start_s + each.start_s, min(start_s + each.end_s, end_s)) for each in heard.words
        )
        self._is_truncated |= heard.transcript.truncated
        self._num_tokens += num_tokens
        item.drop(size_bytes)
        self._tell(heard.transcript)
        self._changes.notify()

    async def _finish(self) -> Heard:
        item = self._item
        size_bytes, heard = self._at_pause
        if not (heard and size_bytes == item.size_bytes):
            heard = await self._hear(self._request(item.audio, item.options.request.word_times))
        self._stable.settle(heard.transcript.text)
        self._drop(len(item.audio), heard, heard.transcript.usage.completion_tokens)
        item.usage = item.usage.with_more(max(0, self._num_tokens - item.usage.completion_tokens))
        transcript = dataclasses.replace(
            heard.transcript,
            text=item.text,
            language=max(self._spoken, key=self._spoken.__getitem__, default=heard.transcript.language),
            usage=item.usage,
            truncated=self._is_truncated,
        )
        return Heard(transcript, self._words)

    def _request(self, audio: bytearray, word_times: WordTimes | None) -> SpeechRequest:
        request = self._item.options.request_for(audio)
        return dataclasses.replace(
            request, word_times=word_times, usual_language=self._language, said=self._stable.said
        )

    async def _hear(self, request: SpeechRequest) -> Heard:
        async with contextlib.aclosing(self._host.transcribe(request)) as events:
            *earlier, transcript = [event async for event in events]
        assert isinstance(transcript, Transcript)
        return Heard(transcript, [word for each in earlier if isinstance(each, Segment) for word in each.words])

    def _tell(self, transcript: Transcript) -> None:
        """Passes on any text that this pass has settled. Only such a pass decides the language."""
        item = self._item
        if (new := self._stable.text[len(item.text) :]) and not item.error:
            self._language = transcript.language
            self._spoken[transcript.language] += len(new)
            item.text += new
            item.usage = item.meter.usage(item.size_bytes, item.text)
            self._emit(ItemText(new, item.usage))

    def _quietest(self, window: bytearray) -> int:
        """The latest of the quietest places at which a full window may be cut."""
        first, end = (self._format.size_bytes(share * self._window_s) for share in _CUT_SHARES)
        loudness = np.convolve(self._format.levels(window[first:end]), _CUT_WEIGHTS, "valid")
        frame = len(loudness) - 1 - int(loudness[::-1].argmin()) + len(_CUT_WEIGHTS) // 2
        return first + frame * self._format.frame_bytes


def _before(words: Sequence[Word], moment_s: float) -> list[Word]:
    return [each for each in words if (each.start_s + each.end_s) / 2 < moment_s]


def _text_of(words: Sequence[Word]) -> str:
    return "".join(each.text for each in words).lstrip()
