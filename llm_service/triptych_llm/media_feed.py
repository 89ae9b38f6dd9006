"""One request's dealings with the encoders."""

import asyncio
import functools
import hashlib
from collections.abc import Callable, Sequence

from torch import Tensor

from triptych_common.media import Size
from triptych_common.tasks import in_turns
from triptych_llm.encoder_client import EncoderPool, MediaStream, RangeCost
from triptych_llm.request import Request
from triptych_llm.scheduling.media import RowRange

_ITEMS_AT_ONCE = 4  # Enough to keep an encoder busy, without taking every turn in its queue.


class MediaFeed:
    """Keeps the files until the request ends, so that rows can be asked for again."""

    def __init__(self, pool: EncoderPool, request: Request) -> None:
        self.digests: list[bytes] = []
        self.costs: dict[int, RangeCost] = {}  # Of each item's first range.
        self._pool, self._request = pool, request
        self._streams: dict[bytes, MediaStream] = {}

    async def describe(self) -> list[Size]:
        """Each item's own size, once all are known to decode."""
        if not (parts := list(self._request.media())):
            return []
        self.digests = await asyncio.to_thread(lambda: [hashlib.sha256(part.data).digest() for part in parts])
        for part, digest in zip(parts, self.digests, strict=True):
            if digest not in self._streams:
                self._streams[digest] = self._pool.stream(part, digest, self._request.id)
        sizes = await in_turns((stream.describe for stream in self._streams.values()), _ITEMS_AT_ONCE)
        by_digest = dict(zip(self._streams, sizes, strict=True))
        return [by_digest[digest] for digest in self.digests]

    async def fetch(
        self, ranges: Sequence[RowRange], sizes: Sequence[Size], deliver: Callable[[int, int, Tensor], None]
    ) -> None:
        """Calls `deliver(item, first row, embeddings)` as rows arrive."""

        async def fetch_range(item: int, start: int, end: int) -> None:
            stream = self._streams[self.digests[item]]
            self.costs.setdefault(item, await stream.fetch(sizes[item], start, end, functools.partial(deliver, item)))

        await in_turns((functools.partial(fetch_range, *rows) for rows in ranges), _ITEMS_AT_ONCE)

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()
