"""Routing keys, which send requests that can share a prefix cache to the same replica.

A key depends only on the request, so every gateway computes the same one with no tokenizer and no shared state.
"""

import hashlib
from collections.abc import Iterator

from triptych.v1 import llm_pb2 as pb

_TEXT_CHARS = 1024
_TOKENS = 256
_SAMPLES = 16
_SAMPLE_BYTES = 256


def conversation_key(request: pb.GenerateRequest) -> bytes:
    """The routing key of a Generate request.

    Every turn of a conversation has the same key, and so has every question about one leading image or document.
    """
    digest = hashlib.sha256(request.cache_salt.encode())
    for piece in _opening(request):
        digest.update(piece)
    return digest.digest()


def file_key(data: bytes) -> bytes:
    """The routing key of a file: its size and some samples. A collision only sends two files to one replica."""
    starts = range(0, len(data), len(data) // _SAMPLES + 1)
    return b"%d" % len(data) + b"".join(data[start : start + _SAMPLE_BYTES] for start in starts)


def _opening(request: pb.GenerateRequest) -> Iterator[bytes]:
    """Yields the start of the prompt, up to the first file or into the first user message.

    It goes past the system prompt, which many conversations share and which alone would send them all to one replica.
    """
    yield request.prompt.text[:_TEXT_CHARS].encode() + repr(request.prompt.token_ids.ids[:_TOKENS]).encode()
    for message in request.messages:
        chars_left = _TEXT_CHARS
        for part in message.content:
            if part.HasField("media"):
                yield part.media.uuid.encode() or file_key(part.media.data)
                return
            text = part.text[:chars_left]
            yield text.encode()
            chars_left -= len(text)
            if not chars_left:
                break
        if message.role == pb.ROLE_USER:
            return
