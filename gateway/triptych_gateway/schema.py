"""The JSON of a chat request. It checks types; the LLM service checks ranges, for gRPC callers too."""

import codecs
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from triptych_common.errors import InvalidRequest, Unsupported

Body = TypeVar("Body", bound=BaseModel)
Count = Annotated[int, Field(ge=0, lt=2**32)]

# Fields of OpenAI's and vLLM's that would change the answer, with the values that do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "length_penalty": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "add_generation_prompt": (True,),
    "skip_special_tokens": (True,),
    **dict.fromkeys(("tools", "functions", "bad_words", "documents", "logits_processors"), ([],)),
    **dict.fromkeys(("logit_bias", "chat_template_kwargs", "mm_processor_kwargs"), ({},)),
    **dict.fromkeys(("echo", "use_beam_search", "continue_final_message", "add_special_tokens"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "return_token_ids"), (False,)),
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "allowed_token_ids", "prompt_logprobs"), ()),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    "truncate_prompt_tokens": (),
}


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


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part] | None, BeforeValidator(_as_parts, str | list[Part] | None)] = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


def _as_list(stop: Any) -> Any:
    return ([stop] if stop else []) if isinstance(stop, str) else stop


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[Message]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    min_tokens: Count | None = None
    stop: Annotated[list[str] | None, BeforeValidator(_as_list, str | list[str] | None)] = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    max_mm_tokens: Count | None = Field(None, description="A bound on the encoder tokens; images and video shrink.")
    cache_salt: str | None = None

    @model_validator(mode="after")
    def _refuse_the_unsupported(self) -> "ChatRequest":
        for name, value in (self.model_extra or {}).items():
            if name in _NEUTRAL and value is not None and value not in _NEUTRAL[name]:
                raise Unsupported(f"This server does not support `{name}`; leave it out.", name)
        if self.stream_options and self.stream_options.continuous_usage_stats:
            param = "stream_options.continuous_usage_stats"
            raise Unsupported(f"This server does not support `{param}`; leave it out.", param)
        return self


class TokenizeRequest(ChatRequest):
    messages: list[Message] = []
    prompt: str | None = Field(None, description="Text to count with no chat template, in place of `messages`.")
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _refuse_other_special_tokens(self) -> "TokenizeRequest":
        if self.add_special_tokens not in (None, self.prompt is not None):
            raise Unsupported("Special tokens are added to a `prompt`, and never to `messages`.", "add_special_tokens")
        return self


class DetokenizeRequest(BaseModel):
    model: str | None = None
    tokens: list[Count]


BODIES: list[type[BaseModel]] = []
"""The routes parse their own bodies, so FastAPI must be told their schemas."""


def json_body(kind: type[BaseModel]) -> dict[str, Any]:
    BODIES.append(kind)
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


def first_fault(invalid: ValidationError) -> InvalidRequest:
    first = invalid.errors(include_input=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
    return InvalidRequest(f"{param or 'The body'}: {first['msg']}.", param or None)


def parse(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as invalid:
        raise first_fault(invalid) from None
