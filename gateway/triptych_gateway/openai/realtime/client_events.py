"""The events that a client sends."""

import binascii
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from triptych_common.errors import InvalidRequest, TooLarge, Unsupported, quoted
from triptych_gateway.openai.fields import as_label
from triptych_gateway.openai.parsing import parse
from triptych_gateway.openai.types import Json

UPDATE = "session.update"
APPEND = "input_audio_buffer.append"
COMMIT = "input_audio_buffer.commit"
CLEAR = "input_audio_buffer.clear"

MAX_EVENT_BYTES = 21 << 20
"""OpenAI allows 15 MiB of audio in an event, which is 20 MiB in base64."""

_MAX_CHARS_WITHOUT_AUDIO = 256 << 10  # It bounds the values in an event, and so the memory and time to parse it.
_MAX_APPEND_VALUES = 16


class ClientEvent(BaseModel):
    """Any of the events, with the fields that its `type` does not have left empty."""

    type: str = ""
    event_id: Annotated[str | None, BeforeValidator(as_label)] = None
    session: Json | None = None
    audio: str | None = None

    def update(self) -> Json:
        if self.session is None:
            raise InvalidRequest(f"`{UPDATE}` needs `session`, an object.", "session")
        return self.session

    def take_audio(self) -> bytes:
        """Decodes the audio, and frees its text."""
        text, self.audio = self.audio, None
        if text is None:
            raise InvalidRequest(f"`{APPEND}` needs `audio`, in base64.", "audio")
        try:
            return binascii.a2b_base64(text, strict_mode=True)
        except ValueError as error:
            raise InvalidRequest(f"`audio` is not base64: {error}.", "audio") from None

    def unsupported(self) -> Unsupported:
        return Unsupported(
            f"A transcription session takes `{UPDATE}`, `{APPEND}`, `{COMMIT}` and `{CLEAR}`, not {quoted(self.type)}.",
            "type",
        )


def parse_event(text: str | None) -> ClientEvent:
    """Parses a message, which is None if it was binary. Failures are RequestErrors."""
    if text is None:
        raise InvalidRequest(f"Events are JSON in text messages. Send audio as base64 in `{APPEND}`.")
    is_long = len(text) > _MAX_CHARS_WITHOUT_AUDIO
    if not is_long or sum(map(text.count, ",[{")) <= _MAX_APPEND_VALUES:
        event = parse(ClientEvent, text.encode())
        if not is_long or event.type == APPEND:
            return event
    raise TooLarge(f"Apart from its `audio`, an event may have {_MAX_CHARS_WITHOUT_AUDIO:,} characters.")
