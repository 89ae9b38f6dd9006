"""The audio that the gateway holds for a live session."""

from collections.abc import Callable


class Backlog:
    """The session's latest audio, which is charged to `hold_bytes`. Positions count bytes from the session's first."""

    def __init__(self, hold_bytes: Callable[[int], None]) -> None:
        self.start = 0
        self._audio = bytearray()
        self._hold_bytes = hold_bytes

    @property
    def end(self) -> int:
        return self.start + len(self._audio)

    def append(self, audio: bytes) -> None:
        """Raises QueueFull, and takes none of it, if the gateway holds too much."""
        self._hold_bytes(len(audio))
        self._audio += audio

    def read(self, start: int, end: int) -> bytes:
        return bytes(self._audio[start - self.start : end - self.start])

    def drop_before(self, position: int) -> None:
        if (size_bytes := position - self.start) > 0:
            del self._audio[:size_bytes]
            self.start = position
            self._hold_bytes(-size_bytes)
