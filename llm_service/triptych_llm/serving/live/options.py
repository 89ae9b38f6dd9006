"""How a live session is heard."""

from dataclasses import dataclass, replace

from triptych_llm.request import SpeechRequest, require
from triptych_llm.serving.live.audio import AudioFormat

MOST_MS = 10_000
"""The longest padding, and the longest pause within a turn."""


@dataclass(frozen=True)
class TurnDetection:
    """How turns of speech are found."""

    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500

    def __post_init__(self) -> None:
        require(0 <= self.threshold <= 1, "turn_detection.threshold", "from 0 to 1")
        require(self.prefix_padding_ms <= MOST_MS, "turn_detection.prefix_padding_ms", f"at most {MOST_MS}")
        require(self.silence_duration_ms <= MOST_MS, "turn_detection.silence_duration_ms", f"at most {MOST_MS}")


@dataclass(frozen=True)
class LiveOptions:
    """The options of the items that begin while they are in effect."""

    request: SpeechRequest  # Without its audio.
    format: AudioFormat
    turn_detection: TurnDetection | None  # Without it, only the caller ends an item.
    user: str = ""

    def request_for(self, audio: bytes | bytearray) -> SpeechRequest:
        """The audio as a file at its own rate, so that the encoder resamples it as it would any other."""
        file = replace(self.request.audio, data=self.format.as_wav(audio), is_transient=True)
        return replace(self.request, audio=file)
