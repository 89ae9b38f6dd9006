"""The reply to a Responses request, and the events of its stream."""

from typing import Any, Literal, NotRequired

from triptych_gateway.openai.responses.schema import AllowedFunctions, FunctionTool, Reasoning, TextOptions
from triptych_gateway.reference.replies.shared import ChosenLogprob, Described, Error, InputUsage, MediaReport, Timings

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Described):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[ChosenLogprob]


class OutputMessage(Described):
    type: Literal["message"]
    id: str
    status: ItemStatus
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(Described):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(Described):
    """What the model thought before its answer."""

    type: Literal["reasoning"]
    id: str
    status: ItemStatus
    summary: list[Any]
    content: list[ReasoningText]


class OutputFunctionCall(Described):
    type: Literal["function_call"]
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str
    """JSON text."""


class OutputUsage(Described):
    reasoning_tokens: int


class ResponseUsage(Described):
    input_tokens: int
    input_tokens_details: InputUsage
    output_tokens: int
    output_tokens_details: OutputUsage
    total_tokens: int


class ResponseError(Described):
    code: Literal["server_error"]
    message: str


class IncompleteDetails(Described):
    reason: Literal["max_output_tokens"]


class Response(Described):
    """An answer, and the request's own settings. It has `usage`, `media` and `timings` once it has ended."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal[ItemStatus, "failed"]
    output: list[OutputReasoning | OutputMessage | OutputFunctionCall]
    usage: ResponseUsage | None
    media: NotRequired[list[MediaReport]]
    timings: NotRequired[Timings]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    store: Literal[False]
    text: TextOptions
    tools: list[FunctionTool]
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedFunctions
    parallel_tool_calls: bool
    instructions: NotRequired[str]
    max_output_tokens: NotRequired[int]
    metadata: NotRequired[dict[str, str]]
    reasoning: NotRequired[Reasoning]
    temperature: NotRequired[float]
    top_logprobs: NotRequired[int]
    top_p: NotRequired[float]
    truncation: NotRequired[Literal["auto", "disabled"]]


class InputTokenCount(Described):
    object: Literal["response.input_tokens"]
    input_tokens: int


class _Event(Described):
    sequence_number: int


class _WithinItemEvent(_Event):
    output_index: int
    item_id: str


class ResponseStatusEvent(_Event):
    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: Response


class OutputItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputReasoning | OutputMessage | OutputFunctionCall


class ContentPartEvent(_WithinItemEvent):
    type: Literal["response.content_part.added", "response.content_part.done"]
    content_index: int
    part: OutputText | ReasoningText


class TextDeltaEvent(_WithinItemEvent):
    type: Literal["response.output_text.delta"]
    content_index: int
    delta: str
    logprobs: list[ChosenLogprob]


class TextDoneEvent(_WithinItemEvent):
    type: Literal["response.output_text.done"]
    content_index: int
    text: str
    logprobs: list[ChosenLogprob]


class ReasoningDeltaEvent(_WithinItemEvent):
    type: Literal["response.reasoning_text.delta"]
    content_index: int
    delta: str


class ReasoningDoneEvent(_WithinItemEvent):
    type: Literal["response.reasoning_text.done"]
    content_index: int
    text: str


class ArgumentsDeltaEvent(_WithinItemEvent):
    type: Literal["response.function_call_arguments.delta"]
    delta: str


class ArgumentsDoneEvent(_WithinItemEvent):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class ResponseErrorEvent(_Event):
    """The stream has failed. `response.failed` follows."""

    type: Literal["error"]
    message: str
    param: str | None
    code: str
    error: Error


ResponseEvent = (
    ResponseStatusEvent
    | OutputItemEvent
    | ContentPartEvent
    | TextDeltaEvent
    | TextDoneEvent
    | ReasoningDeltaEvent
    | ReasoningDoneEvent
    | ArgumentsDeltaEvent
    | ArgumentsDoneEvent
    | ResponseErrorEvent
)
