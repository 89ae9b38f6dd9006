"""The latest audio of a session, which is in no item."""

from triptych_llm.serving.live.audio import AudioFormat
from triptych_llm.serving.live.events import Progress


class InputBuffer:
    """Audio of one format. Positions count the session's bytes, and lie between whole samples."""

    def __init__(self, audio_format: AudioFormat, origin: Progress) -> None:
        """`origin` is the place of its first byte."""
        self.format = audio_format
        self.start = origin.size_bytes
        self.audio = bytearray()
        self._origin = origin

    @property
    def end(self) -> int:
        return self.start + len(self.audio) - len(self.audio) % self.format.sample_bytes

    def take(self, end: int) -> bytearray:
        """Removes what it has before that position."""
        taken = self.audio[: max(0, end - self.start)]
        del self.audio[: len(taken)]
        self.start += len(taken)
        return taken

    @property
    def place(self) -> Progress:
        """That of `start`."""
        origin = self._origin
        return Progress(self.start, origin.duration_s + self.format.duration_s(self.start - origin.size_bytes))
