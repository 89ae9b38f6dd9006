"""The events of a transcription, whichever kind of model makes it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from triptych_llm.usage import Timings, Usage


@dataclass(frozen=True)
class Started:
    """The first event: the recording decodes, and has been counted."""

    usage: Usage
    duration_s: float
    prompt_s: int | None = None  # The most audio in one prompt of a model that also chats. Whisper's counts only once.


@dataclass(frozen=True)
class PartialText:
    """More of the text of the segment that comes next."""

    text: str
    usage: Usage  # The request's, so far.


@dataclass(frozen=True)
class Scores:
    """How one decoding of a window came out."""

    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float  # Zero from a model that does not say.


@dataclass(frozen=True)
class Word:
    """A word with any space before it and its punctuation, and when it is spoken."""

    text: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Segment:
    """A stretch of text, and when it is spoken."""

    start_s: float
    end_s: float
    text: str
    tokens: Sequence[int]
    window_start_s: float
    scores: Scores
    usage: Usage  # The request's, so far.
    language: str = ""
    words: Sequence[Word] = ()  # If they are asked for. Joined, they are `text`.


@dataclass(frozen=True)
class Transcript:
    """The last event."""

    text: str
    language: str
    usage: Usage
    timings: Timings
    truncated: bool = False


SpeechEvent = Started | PartialText | Segment | Transcript


def compression_ratio(text: str) -> float:
    """Repetition raises it."""
    data = text.strip().encode()
    return len(data) / len(zlib.compress(data))
