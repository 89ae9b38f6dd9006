"""The readers of a document's pages, one for each format. They are called on the event loop."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from PIL import Image

from triptych_common.media import Color, Description, Modality, Size
from triptych_common.settings import EncoderSettings
from triptych_encoder.decoding.containers import Wanted, check_wanted
from triptych_encoder.decoding.documents import tiff
from triptych_encoder.decoding.documents.pdf import PdfFile
from triptych_encoder.decoding.images import RGB_BYTES
from triptych_encoder.decoding.sources import FileSource
from triptych_encoder.items import Cut, Cutter, Cutting
from triptych_encoder.lanes import Lanes, Result, Work


class Measures(NamedTuple):
    """What is known of a page before it is rendered."""

    size: Size
    is_transparent: bool = False


class PageReader(Protocol):
    """One stream's document, until `close`. Each method may raise InvalidMedia or TooLarge."""

    async def count_pages(self) -> int: ...

    async def measure(self, numbers: Sequence[int]) -> list[Measures]:
        """Finds what damage it can without rendering or decoding a page."""

    async def cutting(self, number: int, size: Size, background: Color) -> Cutting:
        """Readies a page whose picture the tower would scale to `size`."""

    def close(self) -> None: ...


class PdfPages:
    """Each page is rendered at the size that is asked for, so the tower has nothing to scale. Its paper is white."""

    def __init__(self, file: PdfFile, lanes: Lanes, tenant: Hashable) -> None:
        self._tenant = tenant
        self._file = file
        self._lanes = lanes

    async def count_pages(self) -> int:
        return await self._file.count_pages()

    async def measure(self, numbers: Sequence[int]) -> list[Measures]:
        return [Measures(size) for size in await self._file.measure(numbers)]

    async def cutting(self, number: int, size: Size, background: Color) -> Cutting:
        """It takes its place in the documents' lane, so that a slow page holds up no image."""
        size_bytes = RGB_BYTES * size.width * size.height

        async def render_and_cut(cutter: Cutter) -> Cut:
            async with self._file.rendered(number, size) as pixels:
                load = functools.partial(Image.frombytes, "RGB", size.sides, pixels)
                return await _cutting(self._lanes, size_bytes, load, self._tenant).run(cutter)

        return Cutting(self._lanes.of(Modality.DOCUMENT, size_bytes), render_and_cut)

    def close(self) -> None:
        self._file.close()


class TiffPages:
    """Each page is decoded at its own size, as an image is."""

    def __init__(self, data: bytes, lanes: Lanes, limits: EncoderSettings, tenant: Hashable) -> None:
        self._tenant = tenant
        self._data = data
        self._lanes = lanes
        self._limits = limits
        self._directories: list[int] = []

    async def count_pages(self) -> int:
        self._directories = self._directories or await self._run(lambda _: tiff.find_directories(self._data))
        return len(self._directories)

    async def measure(self, numbers: Sequence[int]) -> list[Measures]:
        return [Measures(page.size, page.is_transparent) for page in await self._read_directories(numbers)]

    async def cutting(self, number: int, size: Size, background: Color) -> Cutting:
        (page,) = await self._read_directories([number])
        load = functools.partial(tiff.decode_page, self._data, page, self._limits.max_image_pixels, background)
        return _cutting(self._lanes, page.decoding_bytes, load, self._tenant)

    def close(self) -> None:
        pass

    async def _read_directories(self, numbers: Sequence[int]) -> list[tiff.TiffPage]:
        def read(number: int, wanted: Wanted) -> tiff.TiffPage:
            check_wanted(wanted)
            return tiff.measure_page(self._data, number, self._directories[number - 1], self._limits)

        await self.count_pages()
        return await self._run(lambda wanted: [read(number, wanted) for number in numbers])

    async def _run(self, work: Work[Result]) -> Result:
        return await self._lanes.of(Modality.DOCUMENT, len(self._data)).run(len(self._data), work, self._tenant)


def _cutting(lanes: Lanes, size_bytes: int, load: Callable[[], Image.Image], tenant: Hashable) -> Cutting:
    """A page is loaded and cut in the lane of images like it. Its picture is not kept."""
    lane = lanes.of(Modality.IMAGE, size_bytes)

    def cut(cutter: Cutter) -> Cut:
        picture = load()
        return cutter(FileSource(Description(Size(*picture.size)), picture))

    return Cutting(lane, lambda cutter: lane.run(size_bytes, lambda _: cut(cutter), tenant))
