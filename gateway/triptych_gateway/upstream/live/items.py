"""A live session's unfinished items, which keep their numbers and times from one call to the next."""

import itertools
from dataclasses import dataclass

from triptych.v1 import llm_pb2 as pb
from triptych_gateway.upstream.accounts import Try


@dataclass
class Item:
    """One turn of speech. Its positions count bytes from the session's first."""

    number: int  # In the session.
    number_in_call: int  # Zero until the current call has started it.
    options: pb.LiveOptions
    last_try: Try
    start: int
    end: int | None = None  # Once it is committed.
    has_text: bool = False  # Whether the client has had some.


class Items:
    """The items that have started and not ended, in order. Only the last can be uncommitted."""

    def __init__(self, options: pb.LiveOptions) -> None:
        self.unfinished: list[Item] = []
        self.settled = 0  # The audio before this is in a committed item, or in none.
        self._sample_bytes = 2 if options.encoding == pb.AUDIO_ENCODING_PCM16 else 1
        self._sample_rate = options.sample_rate
        self._numbers = itertools.count(1)
        self._skipped_bytes = 0  # Of the session's audio, by the current call.

    @property
    def committed(self) -> list[Item]:
        return [item for item in self.unfinished if item.end is not None]

    @property
    def uncommitted(self) -> Item | None:
        return next((item for item in self.unfinished if item.end is None), None)

    @property
    def first_needed(self) -> int:
        """The position from which another replica would need the audio."""
        return next((item.start for item in self.committed if not item.has_text), self.settled)

    def seconds(self, size_bytes: int) -> float:
        return size_bytes / self._sample_bytes / self._sample_rate

    def begin_call(self) -> None:
        """For a call that is sent the committed items back to back, and then the audio from `settled` on."""
        self._skipped_bytes = self.settled - sum(item.end - item.start for item in self.unfinished if item.end)
        for item in self.unfinished:
            item.number_in_call = 0

    def find(self, number_in_call: int) -> Item:
        return next(item for item in self.unfinished if item.number_in_call == number_in_call)

    def restart(self, response: pb.TranscribeLiveResponse) -> Item | None:
        """The item that the call has started, if an earlier call left one."""
        if item := next((each for each in self.unfinished if not each.number_in_call), None):
            item.number_in_call = response.item
            if item.end is None:
                item.start = self._start_of(response)
        return item

    def add(self, response: pb.TranscribeLiveResponse, options: pb.LiveOptions, first_try: Try) -> Item:
        item = Item(next(self._numbers), response.item, options, first_try, self._start_of(response))
        self.unfinished.append(item)
        return item

    def commit(self, item: Item, end_s: float) -> int:
        """Ends the item's audio at a time of the call. Returns that position."""
        item.end = self._position(end_s)
        self.settle(item.end)
        return item.end

    def note(self, progress: pb.LiveProgress) -> None:
        self.settle(progress.settled_bytes + self._skipped_bytes)

    def settle(self, position: int) -> None:
        self.settled = max(self.settled, position - position % self._sample_bytes)

    def _start_of(self, response: pb.TranscribeLiveResponse) -> int:
        return max(self._position(response.started.start_s), self.settled)

    def _position(self, call_s: float) -> int:
        return round(call_s * self._sample_rate) * self._sample_bytes + self._skipped_bytes
