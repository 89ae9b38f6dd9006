"""The JSON of a chat request."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from triptych_common.errors import Unsupported
from triptych_common.rpc.wire import check_part_count
from triptych_gateway.openai.choices.schema import ChoicesRequest
from triptych_gateway.openai.schema import Count, Many, Positive, either


class MediaUrl(BaseModel):
    url: str = Field(description="A data, http(s) or file URL.")
    detail: Literal["auto", "low", "high", "original"] | None = None


Url = Annotated[MediaUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


class InputAudio(BaseModel):
    data: str = Field(description="Base64.")


class Part(BaseModel):
    """The field that `type` names holds the content."""

    type: Literal["text", "refusal", "image_url", "input_audio", "audio_url", "video_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: Url | None = None
    input_audio: InputAudio | None = None
    audio_url: Url | None = None
    video_url: Url | None = None


def _as_parts(content: Any) -> Any:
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


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Many[Part] | None, BeforeValidator(_as_parts, str | Many[Part] | None)] = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None


def _within_bounds(messages: Any) -> Any:
    """Before they are built, since a part takes a hundred times the memory of an empty string that stands for it."""
    if isinstance(messages, list):
        contents = (each.get("content") for each in messages if isinstance(each, dict))
        check_part_count(len(content) if isinstance(content, list) else 1 for content in contents)
    return messages


Messages = Annotated[Many[Message], BeforeValidator(_within_bounds)]


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Many[Tool]


class SomeTools(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolMode = Literal["none", "auto", "required"]
TOOL_CHOICE = either("'none', 'auto', 'required', or an object that names a function or the allowed_tools")


class ChatRequest(ChoicesRequest):
    neutral = ChoicesRequest.neutral | {
        "best_of": (1,),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "add_generation_prompt": (True,),
        **dict.fromkeys(("functions", "documents"), ([],)),
        **dict.fromkeys(("echo", "continue_final_message", "add_special_tokens"), (False,)),
        **dict.fromkeys(("audio", "web_search_options", "chat_template"), ()),
    }

    messages: Messages
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tools: Many[Tool] | None = None
    tool_choice: Annotated[ToolMode | Tool | SomeTools | None, TOOL_CHOICE] = None
    parallel_tool_calls: bool | None = None

    def locate(self, param: str) -> str:
        return re.sub(r"^(tools\[\d+\])\.", r"\1.function.", super().locate(param))


class TokenizeRequest(ChatRequest):
    messages: Messages = Field(default_factory=list)
    prompt: str | None = Field(None, description="Text to count with no chat template, in place of `messages`.")
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _refuse_other_special_tokens(self) -> Self:
        if self.add_special_tokens not in (None, self.prompt is not None):
            raise Unsupported("Special tokens are added to a `prompt`, and never to `messages`.", "add_special_tokens")
        return self
