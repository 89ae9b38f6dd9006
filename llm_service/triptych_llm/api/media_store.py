"""The media that requests have named with a uuid, so that later ones need not send it."""

import dataclasses
import hashlib
from typing import NamedTuple

from cachetools import LRUCache

from triptych_common.errors import MediaNotCached, TooLarge, quoted
from triptych_llm.request import MediaForm, MediaPart, Request

_ENTRY_BYTES = 8192  # Enough for the longest name.


class _Name(NamedTuple):
    tenant: str  # Also one that shares the caches, where only the holder of a file can get a hit.
    cache_salt: str
    uuid_digest: bytes  # A uuid may be as long as a URL.

    @classmethod
    def of(cls, request: Request, uuid: str) -> "_Name":
        return cls(request.tenant, request.cache_salt, hashlib.sha256(uuid.encode()).digest())


class _Stored(NamedTuple):
    data: bytes
    form: MediaForm


class MediaStore:
    """Named files and embeddings, of which the least recently used go. Use it on the event loop."""

    def __init__(self, memory_bytes: int, max_request_bytes: int) -> None:
        self._max_request_bytes = max_request_bytes
        self._stored: LRUCache[_Name, _Stored] = LRUCache(memory_bytes, _size_bytes)

    def complete(self, request: Request) -> Request:
        """Keeps the media that the request names, and returns it with the media that it only refers to."""
        if not any(part.uuid for part in request.media()):
            return request
        own = {part.uuid: _Stored(part.data, part.form) for part in request.media() if part.form != "uuid"}
        try:
            parts = [self._completed(part, own, request) for part in request.media()]
        finally:  # Last, so that they evict nothing that this request needs.
            for uuid in filter(None, own):
                self._keep(_Name.of(request, uuid), own[uuid])
        if sum(len(part.data) for part in parts) > self._max_request_bytes:
            most = self._max_request_bytes
            raise TooLarge(f"The request's media is over {most:,} bytes in all (--max-request-size).", "messages")
        return request.with_media([part] for part in parts)

    def _completed(self, part: MediaPart, own: dict[str, _Stored], request: Request) -> MediaPart:
        if part.form != "uuid":
            return part
        if not (stored := own.get(part.uuid) or self._stored.get(_Name.of(request, part.uuid))):
            message = f"The server holds no media with the uuid {quoted(part.uuid)}. Send the media again with it."
            raise MediaNotCached(message, part.param)
        return dataclasses.replace(part, data=stored.data, form=stored.form)

    def _keep(self, key: _Name, stored: _Stored) -> None:
        if _size_bytes(stored) <= self._stored.maxsize:
            self._stored[key] = stored
        else:
            self._stored.pop(key, None)  # The name no longer means what it did.


def _size_bytes(stored: _Stored) -> int:
    return _ENTRY_BYTES + len(stored.data)
