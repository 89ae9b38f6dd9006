"""One request's dealings with the encoders."""

import asyncio
import contextlib
import copy
import dataclasses
import hashlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Self

from triptych_common.errors import TooLarge
from triptych_common.media import Color, Description, Modality
from triptych_common.models.adapters import Adapter
from triptych_common.tasks import in_turns
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.encoder.stream import EmbeddingChunk, MediaStream, RangeCost
from triptych_llm.inputs.prompt import PlacedMedia
from triptych_llm.request import MediaPart
from triptych_llm.scheduler.encoder_inputs import EmbeddingRange, EncoderInput
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import MediaReport

_ITEMS_AT_ONCE = 4  # Enough to keep an encoder busy, without taking every turn in its queue.

_FileKey = tuple[Modality, bytes]  # With the SHA-256.


class MediaSession:
    """A request's media items, as a context manager: `describe` them, `place` them, then `fetch` their embeddings.

    It keeps the files until it ends, so that embeddings can be fetched again after a preemption. They are those of
    the request's `adapter`, or else the base's. `routing_keys` chooses their encoders, given the files' hashes.
    """

    def __init__(
        self,
        client: EncoderClient,
        parts: Iterable[MediaPart],
        request_id: str,
        cache_salt: str,
        stats: RequestStats | None = None,
        adapter: Adapter | None = None,
        routing_keys: Callable[[Sequence[bytes]], Sequence[bytes]] = list,
    ) -> None:
        self._client = client
        self._parts = list(parts)
        self._request_id = request_id
        self._cache_salt = cache_salt
        self._stats = stats
        self._adapter = adapter
        self._routing_keys = routing_keys
        self._files: list[_FileKey] = []  # Of each item.
        self._placed: Sequence[PlacedMedia] = ()
        self._streams: dict[_FileKey, MediaStream] = {}
        self._costs: dict[int, list[RangeCost]] = {}  # Of each item that was fetched, by its number.
        self._turns = asyncio.Semaphore(_ITEMS_AT_ONCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._streams.values():
            stream.close()

    async def describe(self, background: Color = b"") -> list[Description]:
        """Each item's own size, once all are known to decode. Transparent images are put on `background`."""
        if not (parts := self._parts):
            return []
        hashes, routing_keys = await asyncio.to_thread(self._hash_files)
        self._files = [(part.modality, sha256) for part, sha256 in zip(parts, hashes, strict=True)]
        for part, file, routing_key in zip(parts, self._files, routing_keys, strict=True):
            if file not in self._streams:
                self._streams[file] = self._client.stream(
                    part, file[1], self._request_id, self._cache_salt, background, self._adapter, routing_key
                )
        await self._check_pixels()
        described = await in_turns((stream.describe for stream in self._streams.values()), _ITEMS_AT_ONCE)
        by_file = dict(zip(self._streams, described, strict=True))
        return [by_file[file] for file in self._files]

    def _hash_files(self) -> tuple[Sequence[bytes], Sequence[bytes]]:
        """Each item's SHA-256, and each one's routing key."""
        hashes = [hashlib.sha256(part.data).digest() for part in self._parts]
        return hashes, self._routing_keys(hashes)

    async def _check_pixels(self) -> None:
        """Raises TooLarge if the images have too many pixels together, before any of them is decoded."""
        items = zip(self._parts, self._files, strict=True)
        images = [(part, file) for part, file in items if part.modality == Modality.IMAGE]
        if len(images) < 2:  # The encoder checks each one itself.
            return
        files = list(dict.fromkeys(file for _, file in images))
        read = await in_turns((self._streams[file].read_header for file in files), _ITEMS_AT_ONCE)
        headers = dict(zip(files, read, strict=True))
        pixels = 0
        for part, file in images:
            pixels += headers[file].pixels
            if 0 < (most := headers[file].max_request_pixels) < pixels:
                message = f"With this one, the request's images have more than {most:,} pixels (--max-request-pixels)."
                raise TooLarge(message, part.param)

    def fork(self) -> Self:
        """A session on the same described files and streams, in which to `place` other excerpts. It ends with this."""
        return copy.copy(self)

    def place(self, media: Sequence[PlacedMedia]) -> list[EncoderInput]:
        """Sets the size at which each item will be fetched, and gives the items as the scheduler knows them."""
        self._placed = media
        return [
            EncoderInput(file[1] + repr((item.size, self._streams[file].background)).encode(), item.token_indices)
            for file, item in zip(self._files, media, strict=True)
        ]

    async def fetch(self, wanted: EmbeddingRange) -> AsyncIterator[EmbeddingChunk]:
        """The range's embeddings as they arrive. Its reader must not wait for anything between them."""
        stream = self._streams[self._files[wanted.item]]
        item = self._placed[wanted.item]
        fetching = stream.fetch(item.size, len(item.token_indices), wanted.start, wanted.end)
        async with self._turns, contextlib.aclosing(fetching) as replies:
            async for reply in replies:
                if isinstance(reply, RangeCost):
                    self._record(wanted, item, reply)
                else:
                    yield reply

    def reports(self) -> list[MediaReport]:
        """Each placed item's report, with what the caches have spared it."""
        return [_with_costs(item.report, self._costs.get(number, [])) for number, item in enumerate(self._placed)]

    def _record(self, fetched: EmbeddingRange, item: PlacedMedia, cost: RangeCost) -> None:
        self._costs.setdefault(fetched.item, []).append(cost)
        if cost.encode_s and not cost.reused_tiles and fetched.end - fetched.start == len(item.token_indices):
            self._client.record_speed(item.size, cost)
        if self._stats:
            self._stats.add_encoder_time(cost.preprocess_s, cost.encode_s)


def _with_costs(report: MediaReport, costs: Sequence[RangeCost]) -> MediaReport:
    """An item that was never fetched was in the prefix cache, and so were any tiles before its first range."""
    if not costs:
        return dataclasses.replace(report, cache="kv", reused_tiles=report.tiles)
    encoded = sum((cost.tiles or report.tiles) - cost.reused_tiles for cost in costs if not cost.cached)
    reused = max(0, report.tiles - encoded)  # A preempted sequence may have had some encoded twice.
    return dataclasses.replace(report, cache="embedding" if costs[0].cached else "miss", reused_tiles=reused)
