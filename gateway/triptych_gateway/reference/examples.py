"""The requests that the reference offers as examples. Their media is inline, so they need no other host."""

import base64
import functools
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

from triptych.v1 import llm_pb2 as pb
from triptych_common.media import Modality
from triptych_common.rpc import wire
from triptych_gateway.openai.types import Json
from triptych_gateway.upstream.catalog import generates

Info = pb.LlmServiceInfoResponse


class Example(NamedTuple):
    """A request's body or parameters, less the model's name, and the test that its model must pass."""

    title: str
    fields: Json
    suits: Callable[[Info], bool]


def _any_model(model: Info) -> bool:
    return True


def _transcribes(model: Info) -> bool:
    return model.transcribes


def _takes(modality: Modality) -> Callable[[Info], bool]:
    return lambda model: generates(model) and wire.MODALITIES[modality] in model.modalities


def _data_url(media_type: str, sample: str) -> str:
    data = resources.files(__package__).joinpath("samples", sample).read_bytes()
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _from_user(content: str | list[Json]) -> list[Json]:
    return [{"role": "user", "content": content}]


def _asking(question: str, part_type: str, media: Json) -> Json:
    """The `messages` of one question about one media item."""
    return {"messages": _from_user([{"type": "text", "text": question}, {"type": part_type, part_type: media}])}


@functools.cache
def examples() -> dict[str, list[Example]]:
    """The examples of each path that takes a body or parameters."""
    question = "What is the capital of France?"
    picture = _data_url("image/png", "circle.png")
    city: Json = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    city |= {"additionalProperties": False}

    brief = {"temperature": 0, "max_tokens": 64}
    chat = {"messages": _from_user(question)}
    image = _asking("What is in this image?", "image_url", {"detail": "low", "url": picture})
    audio = _asking("What is said?", "audio_url", {"url": _data_url("audio/ogg", "speech.ogg")})
    video = _asking("What happens?", "video_url", {"url": _data_url("video/webm", "circle.webm")})
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    as_json = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": city}}}
    tool_call = {
        "messages": _from_user("How warm is it in Paris?"),
        "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": city}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    prompt = {"prompt": "The capital of France is"}
    response = {"temperature": 0, "max_output_tokens": 64, "input": question}
    image_parts: list[Json] = [
        {"type": "input_text", "text": "What is in this image?"},
        {"type": "input_image", "detail": "low", "image_url": picture},
    ]
    speech = [Example("Speech", {}, _transcribes)]  # The page attaches speech.ogg as the file.

    return {
        "/v1/chat/completions": [
            Example("Text", brief | chat, generates),
            Example("Image", brief | image, _takes(Modality.IMAGE)),
            Example("Audio", brief | audio, _takes(Modality.AUDIO)),
            Example("Video", brief | video, _takes(Modality.VIDEO)),
            Example("Streamed", brief | chat | streamed, generates),
            Example("JSON answer", brief | chat | as_json, generates),
            Example("Tool call", brief | tool_call, generates),
        ],
        "/v1/completions": [
            Example("Text", brief | prompt, generates),
            Example("Streamed", brief | prompt | streamed, generates),
            Example("Log probabilities", brief | prompt | {"max_tokens": 4, "logprobs": 2}, generates),
        ],
        "/v1/responses": [
            Example("Text", response, generates),
            Example("Image", response | {"input": _from_user(image_parts)}, _takes(Modality.IMAGE)),
            Example("Streamed", response | {"stream": True}, generates),
        ],
        "/v1/audio/transcriptions": speech,
        "/v1/audio/translations": speech,
        "/v1/responses/input_tokens": [Example("Text", {"input": question}, generates)],
        "/tokenize": [
            Example("Conversation", chat, generates),
            Example("Image", image, _takes(Modality.IMAGE)),
            Example("Prompt", prompt | {"return_token_strs": True}, generates),
        ],
        "/detokenize": [Example("Tokens", {"tokens": [72, 105]}, _any_model)],
        "/v1/models/{name}": [Example("Model", {}, _any_model)],
        "/v1/capacity": [Example("Short requests", {"prompt_tokens": 100, "output_tokens": 100}, _any_model)],
    }
