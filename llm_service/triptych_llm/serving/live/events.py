"""The events of a live session. Times are from its first sample."""

from collections.abc import Sequence
from dataclasses import dataclass

from triptych_common.errors import RequestError
from triptych_llm.serving.speech.events import Transcript, Word
from triptych_llm.usage import Usage


@dataclass(frozen=True)
class Accepted:
    """Options are in effect."""


@dataclass(frozen=True)
class ItemStarted:
    """An item's first event."""

    start_s: float
    usage_id: str


@dataclass(frozen=True)
class ItemCommitted:
    """An item's audio is complete."""

    end_s: float
    is_detected: bool  # Whether the service ended it, and not the caller.
    usage: Usage  # Of its input.


@dataclass(frozen=True)
class ItemText:
    """More of an item's text, which will not change."""

    text: str
    usage: Usage  # The item's, so far.


@dataclass(frozen=True)
class ItemCompleted:
    """An item's last event."""

    transcript: Transcript
    words: Sequence[Word]  # If they are asked for.


@dataclass(frozen=True)
class ItemFailed:
    """The last event of an item that has no transcript."""

    error: RequestError


@dataclass(frozen=True)
class Cleared:
    """The audio that was not committed is gone."""


@dataclass(frozen=True)
class Refused:
    """A message has had no effect."""

    error: RequestError


@dataclass(frozen=True)
class Progress:
    """A place in the session's audio. As an event: all before it is done with."""

    size_bytes: int
    duration_s: float


LiveEvent = (
    Accepted | ItemStarted | ItemCommitted | ItemText | ItemCompleted | ItemFailed | Cleared | Refused | Progress
)
