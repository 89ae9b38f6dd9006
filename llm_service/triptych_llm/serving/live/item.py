"""One item of a live session: a turn of speech, or the audio up to a commit."""

import uuid
from collections.abc import Callable

from triptych_common.errors import RequestError
from triptych_llm.serving.live.events import Progress
from triptych_llm.serving.live.meter import Meter
from triptych_llm.serving.live.options import LiveOptions
from triptych_llm.usage import Usage


class Item:
    """The session adds to its audio, and its hearing drops what it is done with."""

    def __init__(
        self, number: int, start: Progress, options: LiveOptions, meter: Meter, hold_bytes: Callable[[int], None]
    ) -> None:
        self.number = number
        self.usage_id = uuid.uuid4().hex
        self.start = start
        self.options = options
        self.meter = meter
        self.audio = bytearray()  # The end of it.
        self.size_bytes = 0  # Of all of it.
        self.voiced_bytes = 0  # Its size when a voice was last heard.
        self.turn_ends: list[int] = []  # Its size at the end of each turn within `audio`, where turns end no item.
        self.is_paused = False  # Whether it will be committed as it is, unless the voice comes back.
        self.committed_at = 0.0  # By time.perf_counter. Zero means not yet.
        self.text = ""  # What the caller has been sent.
        self.usage = Usage()  # The last that the caller was told, which is billed however the item ends.
        self.error: RequestError | None = None
        self._hold_bytes = hold_bytes

    @property
    def dropped_bytes(self) -> int:
        return self.size_bytes - len(self.audio)

    def extend(self, audio: bytearray) -> None:
        """Takes over audio that the session holds. Over a limit, the item fails."""
        self.audio += audio
        self.size_bytes += len(audio)
        if self.error:
            self.drop(len(audio))
            return
        try:
            self.meter.check(self.size_bytes)
        except RequestError as error:
            self.fail(error)

    def drop(self, size_bytes: int) -> None:
        """Lets go of the start of `audio`."""
        self._hold_bytes(-min(size_bytes, len(self.audio)))
        del self.audio[:size_bytes]
        self.turn_ends = [end for end in self.turn_ends if end > self.dropped_bytes]

    def fail(self, error: RequestError) -> None:
        """It keeps no audio from now on. Like a file that is refused, it costs nothing if it has given no text."""
        self.error = error.anew()
        self.drop(len(self.audio))
        if not self.text:
            self.usage = Usage()
