"""A conversation's messages and their parts."""

from dataclasses import dataclass

from triptych_common.media import Detail, Modality


@dataclass(frozen=True)
class MediaPart:
    """A media file in a message."""

    modality: Modality
    data: bytes
    detail: Detail
    param: str  # Where it stands in the request.


@dataclass(frozen=True)
class ToolCall:
    """A call that the assistant made earlier in the conversation."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | MediaPart, ...]
    name: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # Of the call whose result it is.
    reasoning: str = ""  # What the assistant thought before it.
