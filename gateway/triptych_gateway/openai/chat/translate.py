"""A body as a GenerateRequest, with its URLs fetched."""

import functools
import json
from typing import Any

from triptych.v1 import common_pb2
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest, RequestError, TooLarge, Unsupported
from triptych_common.tasks import in_turns
from triptych_gateway.media.data_urls import is_data_url
from triptych_gateway.media.fetcher import Allowance, MediaFetcher
from triptych_gateway.openai.chat.schema import ChatRequest, InputAudio, Message, SomeTools, Tool
from triptych_gateway.openai.choices.schema import ChoicesRequest, CompletionRequest

_FETCHES_AT_ONCE = 8
_MAX_REPEATED_BYTES = 16 << 20
_ROLES = {
    "system": pb.ROLE_SYSTEM,
    "developer": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
    "tool": pb.ROLE_TOOL,
}
_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
_MODALITIES = {
    "image_url": common_pb2.MODALITY_IMAGE,
    "input_audio": common_pb2.MODALITY_AUDIO,
    "audio_url": common_pb2.MODALITY_AUDIO,
    "video_url": common_pb2.MODALITY_VIDEO,
}

_Source = tuple[pb.Media, str, str]  # Where the bytes go, their URL and its place in the request.


def completion_requests(body: CompletionRequest, request_id: str) -> list[pb.GenerateRequest]:
    """One for each prompt."""
    shared, prompts, requests = _shared_fields(body, request_id, body.logprobs), body.prompts, []
    if shared.ByteSize() * (len(prompts) - 1) > _MAX_REPEATED_BYTES:
        raise TooLarge("The other fields, repeated for each prompt, are over 16 MiB.", "prompt")
    for number, prompt in enumerate(prompts):
        raw = pb.RawPrompt(text=prompt) if isinstance(prompt, str) else pb.RawPrompt(token_ids=pb.TokenIds(ids=prompt))
        requests.append(request := pb.GenerateRequest(prompt=raw))
        request.MergeFrom(shared)
        request.request_id += f"-{number}" if number else ""
    return requests


async def chat_request(
    chat: ChatRequest, request_id: str, fetcher: MediaFetcher, allowance: Allowance
) -> pb.GenerateRequest:
    if chat.top_logprobs and not chat.logprobs:
        raise InvalidRequest("top_logprobs needs `logprobs` to be true.", "top_logprobs")
    request = _shared_fields(chat, request_id, (chat.top_logprobs or 0) if chat.logprobs else None)
    if chat.max_completion_tokens:
        request.stopping.max_tokens = chat.max_completion_tokens
    _add_tools(request, chat)
    sources = [
        source for i, message in enumerate(chat.messages) for source in _add_message(request, message, f"messages[{i}]")
    ]

    async def fill(media: pb.Media, url: str, param: str) -> None:
        try:
            media.data = await fetcher.fetch(url, allowance)
        except RequestError as error:
            raise error.at(param) from None

    await in_turns((functools.partial(fill, *source) for source in sources), _FETCHES_AT_ONCE)
    return request


def _shared_fields(body: ChoicesRequest, request_id: str, top_logprobs: int | None) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        model=body.model or "",
        sampling=pb.Sampling(**{field.name: getattr(body, field.name) for field in pb.Sampling.DESCRIPTOR.fields}),
        stopping=pb.Stopping(
            max_tokens=body.max_tokens,
            min_tokens=body.min_tokens or 0,
            stop=body.stop,
            stop_token_ids=body.stop_token_ids,
            ignore_eos=bool(body.ignore_eos),
        ),
        max_mm_tokens=body.max_mm_tokens,
        cache_salt=body.cache_salt or "",
        request_id=request_id,
        n=body.n,
        top_logprobs=top_logprobs,
        response_format=_response_format(body),
        continuous_usage=bool(body.stream and body.stream_options and body.stream_options.continuous_usage_stats),
    )


def _as_text(value: Any) -> str:
    """Empty for None."""
    return (value or "") if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _response_format(body: ChoicesRequest) -> pb.ResponseFormat | None:
    if not (formats := body.formats()):
        return None
    if len(formats) > 1:
        raise InvalidRequest(f"Give only one of {' and '.join(formats)}.", list(formats)[-1])
    ((kind, value),) = formats.values()
    if kind == "json":
        return pb.ResponseFormat(json_schema=_as_text(value))
    return pb.ResponseFormat(one_of=pb.Texts(texts=value)) if kind == "choice" else pb.ResponseFormat(regex=value)


def _add_tools(request: pb.GenerateRequest, chat: ChatRequest) -> None:
    for tool in chat.tools or ():
        name, description, strict = tool.function.name, tool.function.description, tool.function.strict
        request.tools.add(
            name=name, description=description, parameters=_as_text(tool.function.parameters), strict=strict
        )
    request.tool_choice.MergeFrom(_tool_choice(chat.tool_choice or "auto"))
    request.tool_choice.single_call |= chat.parallel_tool_calls is False


def _tool_choice(choice: str | Tool | SomeTools) -> pb.ToolChoice:
    if isinstance(choice, str):
        return pb.ToolChoice(mode=_TOOL_MODES[choice])
    if isinstance(choice, Tool):
        return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, names=[choice.function.name], single_call=True)
    if not (names := [tool.function.name for tool in choice.allowed_tools.tools]):
        raise InvalidRequest("allowed_tools needs at least one tool.", "tool_choice")
    return pb.ToolChoice(mode=_TOOL_MODES[choice.allowed_tools.mode], names=names)


def _add_message(request: pb.GenerateRequest, message: Message, param: str) -> list[_Source]:
    if message.role not in _ROLES or message.function_call:
        raise Unsupported("This server does not support the deprecated functions; use tools.", param)
    if message.content is None and message.role != "assistant":
        raise InvalidRequest(f"{param} needs `content`.", f"{param}.content")
    added = request.messages.add(role=_ROLES[message.role], name=message.name, tool_call_id=message.tool_call_id)
    for call in message.tool_calls or ():
        added.tool_calls.add(id=call.id, name=call.function.name, arguments=_as_text(call.function.arguments))
    content, sources = added.content, []
    for i, part in enumerate(message.content or ()):
        where = f"{param}.content[{i}].{part.type}"
        if (value := getattr(part, part.type)) is None:
            raise InvalidRequest(f"A part of type {part.type} needs the field `{part.type}`.", where)
        if isinstance(value, str):
            content.add(text=value)
            continue
        media = content.add().media
        media.modality = _MODALITIES[part.type]
        if isinstance(value, InputAudio):
            sources.append(
                (media, value.data if is_data_url(value.data) else f"data:;base64,{value.data}", f"{where}.data")
            )
        else:
            media.detail = common_pb2.DETAIL_LOW if value.detail == "low" else common_pb2.DETAIL_HIGH
            sources.append((media, value.url, f"{where}.url"))
    return sources
