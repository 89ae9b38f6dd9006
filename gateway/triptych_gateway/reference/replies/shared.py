"""The parts that several replies have: errors, log probabilities and what a request cost."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, WithJsonSchema, with_config
from typing_extensions import TypedDict

from triptych.v1 import llm_pb2 as pb
from triptych_common.media import Modality
from triptych_gateway.openai.types import Json

# The parts of usage that come only with a prediction, or from a model that can think.
_OCCASIONAL = ("completion_tokens_details", "accepted_prediction_tokens", "rejected_prediction_tokens")


@with_config(ConfigDict(use_attribute_docstrings=True))
class Described(TypedDict):
    """The base of every reply's type. It makes the docstring under a field that field's description.

    A subclass does not inherit those docstrings, so the fields of a type that has subclasses use `Field` instead.
    """


def _numbers_schema(descriptor: Any) -> Json:
    """The schema of what `fields_json` makes of a protobuf message that holds only numbers and such messages."""
    properties = {}
    for field in descriptor.fields:
        number = {"type": "number" if field.type == field.TYPE_DOUBLE else "integer"}
        properties[field.name] = _numbers_schema(field.message_type) if field.message_type else number
    required = [field.name for field in descriptor.fields if field.name not in _OCCASIONAL]
    return {"type": "object", "properties": properties, "required": required}


def _described(descriptor: Any, description: str, **more_fields: Json) -> WithJsonSchema:
    properties = more_fields | _numbers_schema(descriptor)["properties"]
    required = [name for name in properties if name not in _OCCASIONAL]
    schema = {"type": "object", "description": description, "properties": properties, "required": required}
    return WithJsonSchema(schema)


_PROMPT_PARTS = (
    "The prompt is `text_tokens` + `encoder_tokens`, and `encoder_tokens` is the sum over images, audio and video. "
    "A cache hit changes only `cached_tokens`."
)
_STAGES = "Milliseconds in each stage, and from arrival to the first and the last token. Stages overlap."

Usage = Annotated[Json, _described(pb.Usage.DESCRIPTOR, _PROMPT_PARTS)]
InputUsage = Annotated[
    Json, _described(pb.PromptUsage.DESCRIPTOR, _PROMPT_PARTS, cache_write_tokens={"type": "integer", "const": 0})
]
Timings = Annotated[Json, _described(pb.Timings.DESCRIPTOR, _STAGES, fetch_ms={"type": "number"})]


class MediaReport(Described):
    """What was done with one media item. Its size is the one at which the encoder sees it."""

    type: Modality
    tokens: int
    width: NotRequired[int]
    height: NotRequired[int]
    frames: NotRequired[int]
    duration_s: NotRequired[float]
    pages: NotRequired[int]
    """Of a document: how many the model saw. Its size is that of the first, and its counts are sums."""
    omitted_pages: NotRequired[int]
    """The pages of a PDF or a TIFF that the model did not see."""
    downsized: bool
    """Whether a budget or the context made it smaller than its `detail` asked for."""
    cache: NotRequired[Literal["miss", "embedding", "kv", "supplied"]]
    """Which cache spared the encoder. A count has none."""
    tiles: NotRequired[int]
    """The pieces that the encoder takes it in: squares of an image, frames or windows of sound. A count has none."""
    reused_tiles: NotRequired[int]
    """Of those, the ones that a cache or an equal tile spared the encoder."""


class Logprob(Described):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(Logprob):
    """A generated token, and the likeliest ones at its position."""

    top_logprobs: list[Logprob]


class Error(Described):
    message: str
    type: str
    param: str | None
    """The field at fault, such as `messages[0].content[1]`."""
    code: str


class ErrorReply(Described):
    """A refusal, or the last event of a stream that failed."""

    error: Error
