"""Keys that are equal for requests which can share a prefix cache. They need no tokenizer and no memory."""

import hashlib
from collections.abc import Iterator

from triptych.v1 import llm_pb2 as pb

_TEXT_CHARS = 1024
_TOKENS = 256
_SAMPLES, _SAMPLE_BYTES = 16, 256


def conversation_key(request: pb.GenerateRequest) -> bytes:
    """Every turn of a conversation has the same key, and so has every question about one leading image or document."""
    digest = hashlib.sha256(request.cache_salt.encode())
    for piece in _opening(request):
        digest.update(piece)
    return digest.digest()


def file_key(data: bytes) -> bytes:
    """Samples are enough, since two files with one key only share a replica."""
    starts = range(0, len(data), len(data) // _SAMPLES + 1)
    return b"%d" % len(data) + b"".join(data[start : start + _SAMPLE_BYTES] for start in starts)


def _opening(request: pb.GenerateRequest) -> Iterator[bytes]:
    """Up to the first file, or the start of the first user message. A system prompt alone would gather everyone."""
    yield request.prompt.text[:_TEXT_CHARS].encode() + repr(request.prompt.token_ids.ids[:_TOKENS]).encode()
    for message in request.messages:
        room = _TEXT_CHARS
        for part in message.content:
            if part.HasField("media"):
                yield file_key(part.media.data)
                return
            yield (text := part.text[:room]).encode()
            if not (room := room - len(text)):
                break
        if message.role == pb.ROLE_USER:
            return
