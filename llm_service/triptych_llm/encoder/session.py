"""One request's dealings with the encoders."""

import asyncio
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from triptych_common.media import Description, Modality, Size
from triptych_common.tasks import in_turns
from triptych_llm.encoder.client import EncoderPool, MediaStream, RangeCost
from triptych_llm.request import MediaPart
from triptych_llm.scheduler.encoder_inputs import RowRange

_ITEMS_AT_ONCE = 4  # Enough to keep an encoder busy, without taking every turn in its queue.


class MediaFeed:
    """Keeps the files until the request ends, so that rows can be asked for again."""

    def __init__(
        self,
        pool: EncoderPool,
        parts: Iterable[MediaPart],
        request_id: str,
        on_cost: Callable[[RangeCost], None] = lambda _: None,
    ) -> None:
        self.cached: dict[int, bool] = {}  # Whether the encoder had the first range of each item that needed rows.
        self._pool, self._parts, self._request_id, self._on_cost = pool, list(parts), request_id, on_cost
        self._files: list[tuple[Modality, bytes]] = []
        self._streams: dict[tuple[Modality, bytes], MediaStream] = {}

    async def describe(self) -> list[Description]:
        """Returns once all items are known to decode."""
        if not (parts := self._parts):
            return []
        self._files = await asyncio.to_thread(lambda: [(p.modality, hashlib.sha256(p.data).digest()) for p in parts])
        for part, file in zip(parts, self._files, strict=True):
            if file not in self._streams:
                self._streams[file] = self._pool.stream(part, file[1], self._request_id)
        described = await in_turns((stream.describe for stream in self._streams.values()), _ITEMS_AT_ONCE)
        by_file = dict(zip(self._streams, described, strict=True))
        return [by_file[file] for file in self._files]

    def key(self, item: int, size: Size) -> bytes:
        """Equal only for items with equal rows."""
        return self._files[item][1] + repr(size).encode()

    async def fetch(
        self, ranges: Sequence[RowRange], sizes: Sequence[Size], deliver: Callable[[int, int, Tensor], None]
    ) -> None:
        """Calls `deliver(item, first row, embeddings)` as rows arrive."""

        async def fetch_range(item: int, start: int, end: int) -> None:
            stream = self._streams[self._files[item]]
            cost = await stream.fetch(sizes[item], start, end, functools.partial(deliver, item))
            self.cached.setdefault(item, cost.cached)
            self._on_cost(cost)
            self._pool.record_speed(sizes[item], end - start, cost)

        await in_turns((functools.partial(fetch_range, *rows) for rows in ranges), _ITEMS_AT_ONCE)

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()
