"""The replies to transcriptions and translations, in the formats that are JSON."""

from typing import Literal, NotRequired

from triptych_gateway.reference.replies.shared import Described, Timings


class SpeechInputUsage(Described):
    audio_tokens: int
    text_tokens: int


class SpeechUsage(Described):
    type: Literal["tokens"]
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_token_details: SpeechInputUsage


class Transcript(Described):
    """The format `json`."""

    text: str
    usage: SpeechUsage
    timings: Timings
    truncated: NotRequired[Literal[True]]
    """A window's text was cut off for being longer than any speech, as when the model loops."""


class Segment(Described):
    """A stretch of speech. Its times are in seconds, and its scores are those of its window."""

    id: int
    seek: int
    """Where its window starts, in hundredths of a second."""
    start: float
    end: float
    text: str
    language: str
    """The language spoken in it, by its English name. Empty if the model does not say."""
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Word(Described):
    """A word with its punctuation, or a few characters of a script without spaces. Its times are in seconds."""

    word: str
    start: float
    end: float


class DurationUsage(Described):
    type: Literal["duration"]
    seconds: float


class VerboseTranscript(Described):
    """The format `verbose_json`."""

    task: Literal["transcribe", "translate"]
    language: str
    """The text's language, by its English name. Empty if the model does not say."""
    duration: float
    text: str
    segments: list[Segment]
    words: NotRequired[list[Word]]
    """With `timestamp_granularities[]=word`."""
    usage: DurationUsage
    timings: Timings
    truncated: NotRequired[Literal[True]]
    """A window's text was cut off for being longer than any speech, as when the model loops."""


class TranscriptDeltaEvent(Described):
    type: Literal["transcript.text.delta"]
    delta: str
    """More of the text. With `srt` and `vtt`, more of that file: whole cues, or nothing."""
    position: float
    """How far the recording is transcribed, in seconds: the end of the last whole segment."""
    duration: float
    """The recording's length in seconds."""
    usage: NotRequired[SpeechUsage]
    """So far, with `stream_continuous_usage_stats`."""


class TranscriptDoneEvent(Transcript):
    """The whole transcript, which is the deltas joined. With `verbose_json`, it has that format's fields too."""

    type: Literal["transcript.text.done"]
    task: NotRequired[Literal["transcribe", "translate"]]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[Segment]]
    words: NotRequired[list[Word]]
