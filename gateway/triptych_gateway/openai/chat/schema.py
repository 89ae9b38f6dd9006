"""The JSON of a chat request."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from triptych_common.rpc.wire import check_part_count
from triptych_gateway.openai.choices.schema import ChoicesRequest
from triptych_gateway.openai.fields import Count, Many, Positive, either


class MediaUrl(BaseModel):
    url: str = Field(description="A data, http(s) or file URL.")
    detail: Literal["auto", "low", "high", "original"] | None = None


Url = Annotated[MediaUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


class InputAudio(BaseModel):
    data: str = Field(description="Base64.")


class Part(BaseModel):
    """One part of a message's content. The field that `type` names holds its value."""

    type: Literal["text", "refusal", "image_url", "input_audio", "audio_url", "video_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: Url | None = None
    input_audio: InputAudio | None = None
    audio_url: Url | None = None
    video_url: Url | None = None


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


class Message(BaseModel):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Many[Part] | None, BeforeValidator(_as_parts, str | Many[Part] | None)] = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None


def _within_bounds(messages: Any) -> Any:
    """Limits the number of parts before pydantic builds them, since each takes far more memory than its JSON."""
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
    """A tool choice that restricts the model to some of the request's tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolMode = Literal["none", "auto", "required"]
TOOL_CHOICE = either("'none', 'auto', 'required', or an object that names a function or the allowed_tools")


class ChatRequest(ChoicesRequest):
    """A conversation to answer, with the tools that the model may call."""

    neutral_values = ChoicesRequest.neutral_values | {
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
