"""Translation of a chat request's media parts to protobuf, and the fetching of their bytes."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from triptych.v1 import common_pb2
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest, RequestError
from triptych_common.tasks import in_turns
from triptych_gateway.media.data_urls import as_url
from triptych_gateway.media.fetcher import MediaAllowance, MediaFetcher
from triptych_gateway.openai.chat.messages import File, InputAudio, MediaUrl, Part

_FETCHES_AT_ONCE = 8
_MODALITIES = {
    "image_url": common_pb2.MODALITY_IMAGE,
    "input_audio": common_pb2.MODALITY_AUDIO,
    "audio_url": common_pb2.MODALITY_AUDIO,
    "video_url": common_pb2.MODALITY_VIDEO,
    "file": common_pb2.MODALITY_DOCUMENT,
}
_SOURCE_FIELDS: dict[type, str] = {MediaUrl: "url", InputAudio: "data", File: "file_data"}


class MediaSource(NamedTuple):
    """A media part whose bytes are still to be fetched."""

    media: pb.Media  # Receives the bytes.
    url: str
    param: str  # The URL's path in the body, for errors.


def fill_media(media: pb.Media, part: Part, param: str) -> MediaSource | None:
    """Sets all but the bytes, and returns where those are. A part that only has a uuid has none."""
    media.modality = _MODALITIES[part.type]
    media.uuid = part.uuid or ""
    if (value := getattr(part, part.type)) is None:
        return None
    if isinstance(value, MediaUrl | File):
        media.detail = common_pb2.DETAIL_LOW if value.detail == "low" else common_pb2.DETAIL_HIGH
    if isinstance(value, File):
        media.pages = value.pages or ""
    field = _SOURCE_FIELDS[type(value)]
    text = getattr(value, field)
    if part.uuid and not text:
        return None
    if text is None:
        raise InvalidRequest(f"{param} needs `{field}`.", f"{param}.{field}")
    return MediaSource(media, text if isinstance(value, MediaUrl) else as_url(text), f"{param}.{field}")


async def fetch_media(sources: Iterable[MediaSource], fetcher: MediaFetcher, allowance: MediaAllowance) -> None:
    """Fetches the bytes of each source into its request."""

    async def fill(media: pb.Media, url: str, param: str) -> None:
        try:
            media.data = await fetcher.fetch(url, allowance, is_video=media.modality == common_pb2.MODALITY_VIDEO)
        except RequestError as error:
            raise error.at(param) from None

    await in_turns((functools.partial(fill, *source) for source in sources), _FETCHES_AT_ONCE)
