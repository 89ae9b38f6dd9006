"""Routing keys, which send media that is likely to share tiles to the same encoder.

A key depends only on the request, so every LLM service computes the same one with no shared state.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

from triptych_common.media import Modality
from triptych_llm.request import MediaPart, Message, Request


def routing_keys(request: Request, file_hashes: Sequence[bytes]) -> list[bytes]:
    """A key for each media item, given the SHA-256 of each.

    A conversation's *opening* ends with its first user message. Items there go by their own hash, so a file meets the
    same cache whoever sends it. So does all audio and video. An image after the opening is probably the next
    screenshot, and follows the first user message's image or, if that has none, the opening's text. With a
    `prompt_cache_key`, all images follow that. The images of one message always part, to be encoded side by side.
    """
    messages = request.messages
    first_user = next((number for number, each in enumerate(messages) if each.role == "user"), len(messages))
    names = [request.prompt_cache_key] if request.prompt_cache_key else _texts(messages[: first_user + 1])
    conversation = _digest([request.cache_salt, *names])
    keys = list(file_hashes)
    leaders: list[bytes] = []
    for number, images in enumerate(_images(messages)):
        if request.prompt_cache_key or number > first_user:
            for place, item in enumerate(images):
                keys[item] = leaders[place] if place < len(leaders) else conversation + b"%d" % place
        elif number == first_user:
            leaders = [keys[item] for item in images]
    return keys


def _images(messages: Iterable[Message]) -> Iterator[list[int]]:
    """Of each message, its images' numbers among the request's media items."""
    first = 0
    for message in messages:
        media = [part for part in message.parts if isinstance(part, MediaPart)]
        yield [number for number, part in enumerate(media, first) if part.modality == Modality.IMAGE]
        first += len(media)


def _texts(messages: Iterable[Message]) -> list[str]:
    return [part for message in messages for part in message.parts if isinstance(part, str)]


def _digest(texts: Iterable[str]) -> bytes:
    return hashlib.sha256(b"\0".join(text.encode() for text in texts)).digest()
