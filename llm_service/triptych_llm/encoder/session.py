"""One request's dealings with the encoders."""

import asyncio
import contextlib
import copy
import dataclasses
import hashlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import NamedTuple, Self

from triptych_common.errors import TooLarge
from triptych_common.media import Color, Description, Modality, Size
from triptych_common.models.adapters import Adapter
from triptych_common.tasks import in_turns
from triptych_llm.encoder.chunks import EmbeddingChunk, RangeCost
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.encoder.stream import MediaStream
from triptych_llm.encoder.supplied import SuppliedMedia
from triptych_llm.inputs.items import pages_of, part_reports
from triptych_llm.inputs.prompt import PlacedMedia
from triptych_llm.request import MediaForm, MediaPart
from triptych_llm.scheduler.encoder_inputs import EmbeddingRange, EncoderInput
from triptych_llm.telemetry.request_stats import RequestStats
from triptych_llm.usage import MediaReport

_ITEMS_AT_ONCE = 4  # Enough to keep an encoder busy, without taking every turn in its queue.


class _File(NamedTuple):
    """What tells one part's media from another's."""

    modality: Modality
    sha256: bytes
    form: MediaForm
    pages: str | None


class MediaSession:
    """A request's media, as a context manager: `describe` its parts, `place` their items, then `fetch` embeddings.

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
        self._files: list[_File] = []  # Of each part.
        self._descriptions: list[Description] = []  # Of each part.
        self._items: list[tuple[_File, int]] = []  # With the page's number.
        self._placed: Sequence[PlacedMedia] = ()
        self._sources: dict[_File, MediaStream | SuppliedMedia] = {}
        self._costs: dict[int, list[RangeCost]] = {}  # Of each item that was fetched, by its number.
        self._turns = asyncio.Semaphore(_ITEMS_AT_ONCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for source in self._sources.values():
            source.close()

    async def describe(self, background: Color = b"") -> list[Description]:
        """Each part's description, once all are known to decode. Transparent images are put on `background`."""
        if not self._parts:
            return []
        hashes, routing_keys = await asyncio.to_thread(self._hash_files)
        for part, sha256, routing_key in zip(self._parts, hashes, routing_keys, strict=True):
            file = _File(part.modality, sha256, part.form, part.pages)
            self._files.append(file)
            if file not in self._sources:
                self._sources[file] = self._source(part, sha256, background, routing_key)
        await self._check_pixels()
        described = await in_turns((source.describe for source in self._sources.values()), _ITEMS_AT_ONCE)
        by_file = dict(zip(self._sources, described, strict=True))
        self._descriptions = [by_file[file] for file in self._files]
        return self._descriptions

    def _source(
        self, part: MediaPart, sha256: bytes, background: Color, routing_key: bytes
    ) -> MediaStream | SuppliedMedia:
        if part.form == "embeddings":
            return self._client.supplied(part, self._adapter)
        return self._client.stream(
            part, sha256, self._request_id, self._cache_salt, background, self._adapter, routing_key
        )

    def _hash_files(self) -> tuple[Sequence[bytes], Sequence[bytes]]:
        """Each part's SHA-256, and each one's routing key."""
        hashes = [hashlib.sha256(part.data).digest() for part in self._parts]
        return hashes, self._routing_keys(hashes)

    async def _check_pixels(self) -> None:
        """Raises TooLarge if the images have too many pixels together, before any of them is decoded."""
        images = [
            (part, source)
            for part, source in zip(self._parts, map(self._sources.get, self._files), strict=True)
            if part.modality == Modality.IMAGE and not part.is_document and isinstance(source, MediaStream)
        ]
        if len(images) < 2:  # The encoder checks each one itself.
            return
        streams = list(dict.fromkeys(stream for _, stream in images))
        read = await in_turns((stream.read_header for stream in streams), _ITEMS_AT_ONCE)
        headers = dict(zip(streams, read, strict=True))
        pixels = 0
        for part, stream in images:
            pixels += headers[stream].pixels
            if 0 < (most := headers[stream].max_request_pixels) < pixels:
                message = f"With this one, the request's images have more than {most:,} pixels (--max-request-pixels)."
                raise TooLarge(message, part.param)

    def fork(self) -> Self:
        """A session on the same described files and streams, in which to `place` other excerpts. It ends with this."""
        return copy.copy(self)

    def place(self, media: Sequence[PlacedMedia]) -> list[EncoderInput]:
        """Sets the size at which each item will be fetched, and gives the items as the scheduler knows them."""
        self._placed = media
        described = zip(self._files, self._descriptions, strict=True)
        self._items = [(file, page.number) for file, description in described for page in pages_of(description)]
        return [
            EncoderInput(self._content_key(file, page, item.size), item.token_indices)
            for (file, page), item in zip(self._items, media, strict=True)
        ]

    def _content_key(self, file: _File, page: int, size: Size) -> bytes:
        return file.sha256 + repr((file.form, page, size, self._sources[file].background)).encode()

    async def fetch(self, wanted: EmbeddingRange) -> AsyncIterator[EmbeddingChunk]:
        """The range's embeddings as they arrive. Its reader must not wait for anything between them."""
        file, page = self._items[wanted.item]
        item = self._placed[wanted.item]
        fetching = self._sources[file].fetch(page, item.size, len(item.token_indices), wanted.start, wanted.end)
        async with self._turns, contextlib.aclosing(fetching) as replies:
            async for reply in replies:
                if isinstance(reply, RangeCost):
                    self._record(wanted, item, reply)
                else:
                    yield reply

    def reports(self) -> list[MediaReport]:
        """Each part's report, with what the caches have spared it."""
        return part_reports(self._descriptions, map(self._report, range(len(self._placed))))

    def _report(self, item: int) -> MediaReport:
        report = self._placed[item].report
        file, _ = self._items[item]
        if file.form == "embeddings":
            return dataclasses.replace(report, cache="supplied", reused_tiles=report.tiles)
        return _with_costs(report, self._costs.get(item, []))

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
