"""The replies to chat and text completion requests, whole and streamed."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field

from triptych_gateway.reference.replies.shared import ChosenLogprob, Described, MediaReport, Timings, Usage

ChatFinishReason = Literal["stop", "length", "tool_calls", "function_call"]
TextFinishReason = Literal["stop", "length"]


class RankedLogprob(Described):
    logprob: float
    rank: int
    decoded_token: str


class _PromptFields(Described):
    prompt_token_ids: Annotated[NotRequired[list[int]], Field(description="With `return_token_ids`.")]
    prompt_text: Annotated[NotRequired[str], Field(description="With `return_prompt_text`.")]
    prompt_logprobs: Annotated[
        NotRequired[list[dict[str, RankedLogprob] | None]],
        Field(description="By token id, each prompt token and the likeliest ones. Null for the first and for media."),
    ]


class _Choice(Described):
    index: int
    stop_reason: Annotated[
        NotRequired[str | int | None],
        Field(description="The request's own stop string or stop token, if one ended the choice."),
    ]
    token_ids: Annotated[NotRequired[list[int]], Field(description="With `return_token_ids`.")]


class _Head(Described):
    id: str
    created: int
    model: str


class _Whole(_Head):
    usage: Usage
    media: list[MediaReport]
    timings: Timings


class _Chunk(_Head):
    usage: Annotated[NotRequired[Usage | None], Field(description="As `stream_options` asks.")]
    media: Annotated[NotRequired[list[MediaReport]], Field(description="On the last chunk.")]
    timings: Annotated[NotRequired[Timings], Field(description="On the last chunk.")]


class AnswerFunction(Described):
    name: str
    arguments: str
    """JSON text."""


class AnswerToolCall(Described):
    id: str
    type: Literal["function"]
    function: AnswerFunction


class AnswerMessage(Described):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str | None]
    """What the model thought first. Only a model that can think has it."""
    refusal: None
    tool_calls: NotRequired[list[AnswerToolCall]]
    function_call: NotRequired[AnswerFunction]
    """In place of `tool_calls`, for a request with the older `functions`."""


class ChatLogprobs(Described):
    content: list[ChosenLogprob]
    refusal: None


class ChatChoice(_Choice):
    message: AnswerMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason


class ChatCompletion(_Whole, _PromptFields):
    """The answers to a conversation."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class FunctionDelta(Described):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(Described):
    """The next piece of a call. Only the first has its id, type and name."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class MessageDelta(Described):
    role: NotRequired[Literal["assistant"]]
    reasoning: NotRequired[str]
    content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCallDelta]]
    function_call: NotRequired[FunctionDelta]


class ChatChunkChoice(_Choice):
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason | None


class ChatCompletionChunk(_Chunk, _PromptFields):
    """The next piece of an answer. The first chunk has the fields about the prompt."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class TextLogprobs(Described):
    """A table with a row for each token. An echoed prompt's first token has nulls."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(_Choice, _PromptFields):
    text: str
    logprobs: TextLogprobs | None
    finish_reason: TextFinishReason | None
    """Null in a stream, until the choice ends."""


class TextCompletion(_Whole):
    """The continuations of the prompts, `n` for each."""

    object: Literal["text_completion"]
    choices: list[TextChoice]


class TextCompletionChunk(_Chunk):
    """The next piece of a continuation. A choice's first chunk has the fields about its prompt."""

    object: Literal["text_completion"]
    choices: list[TextChoice]
