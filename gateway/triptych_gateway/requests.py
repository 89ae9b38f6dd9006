"""A chat request as a GenerateRequest, with its URLs fetched."""

import functools

from triptych.v1 import common_pb2
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest, RequestError, Unsupported
from triptych_common.tasks import in_turns
from triptych_common.wire import check_part_count
from triptych_gateway.data_urls import is_data_url
from triptych_gateway.fetching import Allowance, MediaFetcher
from triptych_gateway.schema import ChatRequest, InputAudio, Message

_FETCHES_AT_ONCE = 8
_ROLES = {"system": pb.ROLE_SYSTEM, "developer": pb.ROLE_SYSTEM, "user": pb.ROLE_USER, "assistant": pb.ROLE_ASSISTANT}
_MODALITIES = {
    "image_url": common_pb2.MODALITY_IMAGE,
    "input_audio": common_pb2.MODALITY_AUDIO,
    "audio_url": common_pb2.MODALITY_AUDIO,
    "video_url": common_pb2.MODALITY_VIDEO,
}

_Source = tuple[pb.Media, str, str]  # Where the bytes go, their URL and its place in the request.


async def generate_request(
    chat: ChatRequest, request_id: str, fetcher: MediaFetcher, allowance: Allowance
) -> pb.GenerateRequest:
    check_part_count(len(message.content or ()) for message in chat.messages)
    request = pb.GenerateRequest(
        model=chat.model or "",
        sampling=pb.Sampling(**{field.name: getattr(chat, field.name) for field in pb.Sampling.DESCRIPTOR.fields}),
        stopping=pb.Stopping(
            max_tokens=chat.max_completion_tokens or chat.max_tokens,
            min_tokens=chat.min_tokens or 0,
            stop=chat.stop,
            stop_token_ids=chat.stop_token_ids,
            ignore_eos=bool(chat.ignore_eos),
        ),
        max_mm_tokens=chat.max_mm_tokens,
        cache_salt=chat.cache_salt or "",
        request_id=request_id,
    )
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


def _add_message(request: pb.GenerateRequest, message: Message, param: str) -> list[_Source]:
    if message.role not in _ROLES or message.tool_calls or message.function_call:
        raise Unsupported("This server does not support tool calls or their results.", param)
    if message.content is None and message.role != "assistant":
        raise InvalidRequest(f"{param} needs `content`.", f"{param}.content")
    content = request.messages.add(role=_ROLES[message.role], name=message.name or "").content
    sources = []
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
