"""A conversation's messages and their parts."""

from dataclasses import dataclass
from typing import Literal

from triptych_common.media import Detail, Modality, Size
from triptych_llm.request.checks import require

_MAX_PAGES_CHARS = 8192

MediaForm = Literal["file", "embeddings", "uuid"]
"""What a part's data is: a file, a serialized MediaEmbeddings, or nothing until its uuid has been looked up."""


@dataclass(frozen=True)
class MediaPart:
    """A piece of media in a message."""

    modality: Modality  # As the model sees it, so a document's is IMAGE.
    data: bytes
    detail: Detail
    param: str  # Where it stands in the request.
    form: MediaForm = "file"
    uuid: str = ""
    pages: str | None = None  # Only of a document: those to take, as "1-3,7", or empty for all.
    encoded_at: Size | None = None  # Of embeddings, once they have been read. No other size is possible then.
    is_transient: bool = False  # Whether it will not come again, like live audio, so that no cache need keep it.

    def __post_init__(self) -> None:
        if self.pages:
            where = f"{self.param}.pages"
            require(len(self.pages) <= _MAX_PAGES_CHARS, where, f"at most {_MAX_PAGES_CHARS} characters")
            require(self.form != "embeddings", where, "unset for embeddings, whose ranges are the pages")

    @property
    def is_document(self) -> bool:
        return self.pages is not None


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
