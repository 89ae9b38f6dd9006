"""The JSON of a Responses request's input, and its conversion to chat messages."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from triptych_common.errors import InvalidRequest, Unsupported
from triptych_common.rpc.wire import check_part_count
from triptych_gateway.openai import spellings
from triptych_gateway.openai.chat import messages as chat
from triptych_gateway.openai.fields import Many
from triptych_gateway.openai.spellings import SpellChecked

_CHAT_TYPES = {
    **dict.fromkeys(("input_text", "output_text", "reasoning_text"), "text"),
    "input_image": "image_url",
    "input_file": "file",
}
MEDIA_ADVICE = 'send media in an item\'s `content`, as parts such as {"type": "input_image", "image_url": ...}'


class InputPart(SpellChecked):
    """One part of an item's content: text, an image, a document or audio."""

    advice = (
        spellings.MEDIA_SIZE_ADVICE
        | spellings.FILE_ADVICE
        | dict.fromkeys((*spellings.PART_FIELDS, "audio_url", "video_url"), MEDIA_ADVICE)
    )

    type: Literal["input_text", "output_text", "reasoning_text", "refusal", "input_image", "input_file", "input_audio"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_data: str | None = Field(default=None, description="A PDF or a TIFF, as base64 or a data URL.")
    file_url: str | None = None
    filename: str | None = None
    pages: str | None = Field(default=None, description='Those of the file to take, such as "1-3,7". Default: all.')
    detail: chat.Detail | None = None
    input_audio: chat.InputAudio | None = None
    uuid: chat.Uuid = None

    @property
    def value_field(self) -> str:
        if self.type == "input_file":
            return "file_url" if self.file_url and not self.file_data else "file_data"
        return _CHAT_TYPES.get(self.type, self.type)

    @model_validator(mode="after")
    def _refuse_a_second_value(self) -> Self:
        for name in ("text", "image_url", "input_audio", "file_data", "file_url"):
            if name != self.value_field and getattr(self, name):
                raise spellings.misspelled(name, "give it a part of its own")
        if self.pages and self.type != "input_file":
            raise spellings.misspelled("pages", "send the file as a part of type `input_file`")
        return self

    def as_chat(self, param: str) -> chat.Part:
        field = self.value_field
        kind = _CHAT_TYPES.get(self.type, self.type)
        if (value := getattr(self, field)) is None and not self.uuid:
            raise InvalidRequest(f"A part of type {self.type} needs the field `{field}`.", f"{param}.{field}")
        if kind == "image_url":
            value = chat.MediaUrl(url=value, detail=self.detail)
        elif kind == "file":
            value = chat.File(file_data=value, detail=self.detail, pages=self.pages)
        return chat.Part.model_validate({"type": kind, kind: value, "uuid": self.uuid})


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Content = Annotated[Many[InputPart] | None, BeforeValidator(_as_parts, str | Many[InputPart] | None)]


class ReasoningSummary(BaseModel):
    text: str


class InputItem(SpellChecked):
    """One item of the input: a message, the assistant's thinking, a function call or a call's output."""

    advice = dict.fromkeys(spellings.MEDIA_FIELDS, MEDIA_ADVICE)

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content = None
    summary: Many[ReasoningSummary] | None = None
    encrypted_content: str | None = None
    status: str | None = None

    @property
    def content_field(self) -> str:
        return "output" if self.type == "function_call_output" else "content"

    @property
    def is_assistants(self) -> bool:
        return self.type in ("reasoning", "function_call") or (self.type == "message" and self.role == "assistant")

    @property
    def is_unfinished_answer(self) -> bool:
        return self.is_assistants and self.type != "function_call" and self.status in ("in_progress", "incomplete")

    def locate_content(self, path: str) -> str:
        """Maps a path within the content of the chat message that was built from it to the path in this item."""
        if file := re.fullmatch(r"\[(\d+)\]\.file\.file_data", path):
            part = getattr(self, self.content_field)[int(file[1])]
            path = f"[{file[1]}].{part.value_field}"
        return f".{self.content_field}{path}"

    def continues(self, earlier: "InputItem") -> bool:
        """Whether it belongs to the same assistant's message as the item before it."""
        if self.type == "function_call":
            return earlier.is_assistants
        return self.is_assistants and earlier.type == "reasoning"

    def as_chat(self, param: str) -> chat.Message:
        def needed(field: str) -> Any:
            if (value := getattr(self, field)) is None:
                raise InvalidRequest(f"An item of type {self.type} needs the field `{field}`.", f"{param}.{field}")
            return value

        if self.type == "function_call":
            function = chat.FunctionCall(name=needed("name"), arguments=self.arguments)
            return chat.Message(role="assistant", tool_calls=[chat.ToolCall(id=self.call_id, function=function)])
        if self.type == "reasoning":
            return chat.Message(role="assistant", reasoning=self._thinking(param))
        role: Any = needed("role") if self.type == "message" else "tool"
        field = self.content_field
        content = [part.as_chat(f"{param}.{field}[{i}]") for i, part in enumerate(needed(field))]
        return chat.Message(role=role, content=content, tool_call_id=self.call_id)

    def _thinking(self, param: str) -> str:
        """Its text, or else its summary."""
        for index, part in enumerate(self.content or ()):
            if part.text is None:
                raise InvalidRequest("A part of a reasoning item needs `text`.", f"{param}.content[{index}].text")
        texts = [part.text or "" for part in self.content or self.summary or ()]
        if self.encrypted_content and not texts:
            raise Unsupported(
                "This server cannot read `encrypted_content`; leave the item out.", f"{param}.encrypted_content"
            )
        return "\n".join(texts)


def _as_items(given: Any) -> Any:
    """Turns text into one item, and limits the number of parts before pydantic builds them."""
    if isinstance(given, list):
        check_part_count(chat.count_parts(item, ("content", "output", "summary")) for item in given)
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


InputItems = Annotated[Many[InputItem], BeforeValidator(_as_items, str | Many[InputItem])]
