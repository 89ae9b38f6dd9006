"""Images, recordings and videos: files that are one item each, and are described by decoding them whole."""

import asyncio
import functools
from collections.abc import Callable

from cachetools import LRUCache

from triptych_common.media import Color, Description, Modality, Size
from triptych_common.settings import EncoderSettings
from triptych_encoder.decoding.footprints import read_footprint
from triptych_encoder.decoding.images import RGB_BYTES, Header
from triptych_encoder.decoding.sources import FileSource, Picture, decode
from triptych_encoder.items import Cut, Cutter, Cutting, Item, MediaFile, Opening, has_no_pages
from triptych_encoder.lanes import Lane, Lanes
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.pausing import PausingSource

_PICTURE_CACHE_BYTES = 256 << 20
_DESCRIPTION_CACHE_BYTES = 16 << 20
_DESCRIPTION_ENTRY_BYTES = 256  # Without its loudness.


class Files:
    """What all such files share: the lanes, the limits and the caches."""

    def __init__(self, lanes: Lanes, limits: EncoderSettings, metrics: EncoderMetrics, pairs_frames: bool) -> None:
        self.lanes = lanes
        self.limits = limits
        self.metrics = metrics
        self.pairs_frames = pairs_frames
        self.descriptions: LRUCache[tuple[Modality, bytes], Description] = LRUCache(
            _DESCRIPTION_CACHE_BYTES, _description_bytes
        )
        # Images that `describe` decoded, kept so that cutting them does not decode them again.
        self.pictures: LRUCache[bytes, FileSource] = LRUCache(_PICTURE_CACHE_BYTES, _picture_bytes)

    def known(self, file: MediaFile) -> Description | None:
        return self.descriptions.get((file.modality, file.key))


class SingleItem:
    """An `OpenFile` that is its own `Item`. It is called on the event loop, and decodes on a lane's threads."""

    page = 0

    def __init__(self, files: Files, opening: Opening) -> None:
        self.opening = opening
        self.description = files.known(opening.file)  # Once the whole file is known to decode.
        self._files = files
        self._file = opening.file
        self._header: Header | None = None  # Once it has been read.
        self._stream: FileSource | None = None  # Of audio or video, which keeps its place from one cut to the next.

    @property
    def own(self) -> Description:
        assert self.description
        return self.description

    @property
    def background(self) -> Color:
        own = self.own.own_background if isinstance(self.own, Picture) else b""
        return self.opening.background if own and own != self.opening.background else b""

    @property
    def key(self) -> bytes:
        return self._file.key + self.background

    async def count_pixels(self) -> int:
        if self._file.modality != Modality.IMAGE:
            return 0
        if self.description:
            return self.description.size.width * self.description.size.height
        return (await self._read_header()).pixels

    async def describe(self) -> Description:
        if self.description:
            return self.description
        files = self._files
        modality = self._file.modality
        data = await self._file.read()

        def describe(wanted: Callable[[], bool]) -> tuple[Description, FileSource | None]:
            description, source = self._decode(data, wanted)
            is_kept = modality == Modality.IMAGE and _picture_bytes(source) <= files.pictures.maxsize
            return description, source if is_kept else None  # A large picture goes while its memory still counts.

        with files.metrics.stages["decode"].time():
            size_bytes = (await self._read_header()).decoding_bytes
            lane = files.lanes.of(modality, size_bytes)
            self.description, picture = await lane.run(size_bytes, describe, self._file.tenant)
        if _description_bytes(self.description) <= files.descriptions.maxsize:
            files.descriptions[modality, self._file.key] = self.description
        if picture:
            files.pictures[self.key] = picture
        return self.description

    def item(self, page: int) -> Item:
        if page:
            raise has_no_pages(self._file.modality, "rows.page")
        return self

    async def cutting(self, size: Size) -> Cutting:
        lane = self._files.lanes.of(self._file.modality, await self._cutting_bytes())
        return Cutting(lane, functools.partial(self._cut, lane))

    def rest(self) -> None:
        if self._file.modality == Modality.VIDEO:  # Its decoder holds many frames.
            self.close()

    def close(self) -> None:
        """Closes the decoder on another thread, since closing waits for any read in progress."""
        if self._stream:
            asyncio.get_running_loop().run_in_executor(None, self._stream.close)
            self._stream = None

    def _kept_picture(self) -> FileSource | None:
        return self._files.pictures.get(self.key) if self._file.modality == Modality.IMAGE else None

    def _decode(self, data: bytes, wanted: Callable[[], bool]) -> tuple[Description, FileSource]:
        files = self._files
        return decode(self._file.modality, data, files.limits, wanted, self.opening.background, files.pairs_frames)

    async def _read_header(self) -> Header:
        if self._header is None:
            modality = self._file.modality
            data = await self._file.read()
            lane = self._files.lanes.of(modality, len(data))
            self._header = await lane.run(
                len(data), lambda _: read_footprint(modality, data, self._files.limits), self._file.tenant
            )
        return self._header

    async def _cutting_bytes(self) -> int:
        if picture := self._kept_picture():
            return _picture_bytes(picture)
        return (await self._read_header()).decoding_bytes

    async def _cut(self, lane: Lane, cutter: Cutter) -> Cut:
        """Cuts tiles from the decoded picture, or else from the file."""
        if picture := self._kept_picture():
            return await lane.run(_picture_bytes(picture), lambda _: cutter(picture), self._file.tenant)
        size_bytes = (await self._read_header()).decoding_bytes
        data = await self._file.read()
        if self._file.modality != Modality.IMAGE and self._stream is None:
            self._stream = FileSource(self.own, data)
        stream = self._stream

        def cut(wanted: Callable[[], bool]) -> Cut:
            return cutter(PausingSource(stream, wanted) if stream else self._decode(data, wanted)[1])

        return await lane.run(size_bytes, cut, self._file.tenant)


def _description_bytes(description: Description) -> int:
    return _DESCRIPTION_ENTRY_BYTES + len(description.loudness) + len(description.voice_loudness)


def _picture_bytes(source: FileSource) -> int:
    return RGB_BYTES * source.original.width * source.original.height
