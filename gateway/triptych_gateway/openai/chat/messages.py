"""The JSON of a chat request's messages."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from triptych_common.rpc.wire import check_part_count
from triptych_gateway.openai import spellings
from triptych_gateway.openai.fields import Many, as_label, either
from triptych_gateway.openai.spellings import SpellChecked

MEDIA_ADVICE = (
    'send media in a message\'s `content`, as parts such as {"type": "image_url", "image_url": {"url": ...}} '
    "with an http(s) or data URL; `audio_url` and `video_url` have the same form"
)
PAGES_ADVICE = 'choose pages in a part such as {"type": "file", "file": {"file_data": ..., "pages": "1-3"}}'
_MEDIA_TYPES = ("image_url", "input_audio", "audio_url", "video_url", "file")
_PEER_PART_TYPES = ("image", "audio", "video", "input_image", "input_video")

Detail = Literal["auto", "low", "high", "original"]
Uuid = Annotated[
    str | None,
    BeforeValidator(as_label),
    Field(description="Names the media. A later part with this name need not send it."),
]


class MediaUrl(SpellChecked):
    advice = spellings.MEDIA_SIZE_ADVICE | {"pages": PAGES_ADVICE}

    url: str | None = Field(default=None, description="A data, http(s) or file URL. With a `uuid` it may be null.")
    detail: Detail | None = None


Url = Annotated[MediaUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


class InputAudio(BaseModel):
    data: str | None = Field(default=None, description="Base64. With a `uuid` it may be null.")


class File(SpellChecked):
    """A PDF or a TIFF, whose pages the model sees as images."""

    advice = spellings.MEDIA_SIZE_ADVICE | spellings.FILE_ADVICE

    file_data: str | None = Field(default=None, description="Base64, or a data, http(s) or file URL.")
    filename: str | None = Field(default=None, description="It has no effect: the format is found from the content.")
    detail: Detail | None = None
    pages: str | None = Field(default=None, description='Those to take, such as "1-3,7". Default: all.')


class Part(SpellChecked):
    """One part of a message's content. The field that `type` names holds its value."""

    advice = spellings.MEDIA_SIZE_ADVICE | dict.fromkeys(spellings.PART_FIELDS, MEDIA_ADVICE) | {"pages": PAGES_ADVICE}

    type: Literal["text", "refusal", "image_url", "input_audio", "audio_url", "video_url", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: Url | None = None
    input_audio: InputAudio | None = None
    audio_url: Url | None = None
    video_url: Url | None = None
    file: File | None = None
    uuid: Uuid = None

    @model_validator(mode="before")
    @classmethod
    def _read_other_types(cls, fields: Any) -> Any:
        """Takes the parts of the Responses API, and media with no `type`, as vLLM does."""
        if not isinstance(fields, dict):
            return fields
        match fields.get("type"):
            case "input_text" | "output_text":
                return fields | {"type": "text"}
            case "input_image" if isinstance(url := fields.get("image_url"), str):
                return fields | {"type": "image_url", "image_url": {"url": url, "detail": fields.get("detail")}}
            case None if kind := next(filter(fields.get, _MEDIA_TYPES), None):
                return fields | {"type": kind}
            case None if fields.get("uuid") and (kind := next(filter(fields.__contains__, _MEDIA_TYPES), None)):
                return fields | {"type": kind}
            case kind if kind in _PEER_PART_TYPES:
                raise spellings.misspelled("type", MEDIA_ADVICE)
        return fields

    @model_validator(mode="after")
    def _refuse_a_second_value(self) -> Self:
        for name in sorted(self.model_fields_set - {"type", "refusal", "uuid", self.type}):
            value = getattr(self, name)
            if value.url if isinstance(value, MediaUrl) else value:
                raise spellings.misspelled(name, f"give it a part of its own, of type `{name}`")
        return self


def _as_parts(content: Any) -> Any:
    """Turns content that is a string, or a list with strings in it, into text parts."""
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class FunctionCall(BaseModel):
    name: str
    arguments: Annotated[str | dict[str, Any] | None, either("JSON text")] = None


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


# Other servers return their thinking as objects, which no template can read.
Thinking = Annotated[str | None, BeforeValidator(lambda value: value if isinstance(value, str) else None)]


class Message(SpellChecked):
    """One turn of a conversation."""

    advice = dict.fromkeys(set(spellings.MEDIA_FIELDS) - {"images"}, MEDIA_ADVICE) | {
        "tools": "send them as the request's `tools`",
    }

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Many[Part] | None, BeforeValidator(_as_parts, str | Many[Part] | None)] = None
    images: Annotated[Many[str] | None, either("a list of images, each as base64 or a URL")] = Field(
        default=None, description="As Ollama takes them. They stand before `content`."
    )
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: Thinking = Field(default=None, description="An assistant's thinking, for the chat template.")
    reasoning_content: Thinking = Field(default=None, description="The older name of `reasoning`.")
    function_call: Annotated[FunctionCall | None, BeforeValidator(lambda call: call or None)] = Field(
        default=None, description="The older form of `tool_calls`. The role `function` gives its result."
    )

    def locate(self, param: str) -> str:
        """Maps a path in the protobuf Message that was built from this one to the path in this one."""
        if self.images and (part := re.fullmatch(r"content\[(\d+)\]", param)):
            index = int(part[1])
            return f"images[{index}]" if index < len(self.images) else f"content[{index - len(self.images)}]"
        return "function_call" if param.startswith("tool_calls") and not self.tool_calls else param


def count_parts(message: Any, fields: Iterable[str]) -> int:
    """How many items are in those of the fields that are lists, in a message that has not been validated yet."""
    if not isinstance(message, dict):
        return 0
    return sum(len(items) for items in map(message.get, fields) if isinstance(items, list))


def _within_bounds(messages: Any) -> Any:
    """Limits the number of parts before pydantic builds them, since each takes far more memory than its JSON."""
    if isinstance(messages, list):
        check_part_count(count_parts(each, ("content", "images")) for each in messages)
    return messages


Messages = Annotated[Many[Message], BeforeValidator(_within_bounds)]
