"""PDFs and TIFFs: files whose pages are an item each, and are described without being rendered."""

from dataclasses import dataclass, field, replace

from cachetools import LRUCache

from triptych_common.errors import InvalidMedia, InvalidRequest
from triptych_common.media import Color, Description, Modality, Page, Size
from triptych_common.models.families import MediaProcessor
from triptych_common.settings import EncoderSettings
from triptych_encoder.decoding.documents.pdf import PdfFile, is_pdf
from triptych_encoder.decoding.documents.processes import Processes
from triptych_encoder.decoding.documents.selection import Selection
from triptych_encoder.decoding.images.tiff_pages import is_tiff
from triptych_encoder.items import Cutting, Item, MediaFile, Opening, has_no_pages
from triptych_encoder.lanes import Lanes
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.pages import Measures, PageReader, PdfPages, TiffPages

_SURVEY_CACHE_PAGES = 1 << 16  # Each takes about 300 bytes.


@dataclass(frozen=True)
class _Survey:
    """What is known of a file, whichever pages its callers chose."""

    is_pdf: bool
    total_pages: int
    pages: dict[int, Measures] = field(default_factory=dict)


class Documents:
    """What all documents share: the PDF processes, the lanes, the limits and the cache of surveys."""

    def __init__(
        self, lanes: Lanes, limits: EncoderSettings, metrics: EncoderMetrics, processor: MediaProcessor
    ) -> None:
        self.limits = limits
        self.metrics = metrics
        self.processor = processor
        self.surveys: LRUCache[bytes, _Survey] = LRUCache(_SURVEY_CACHE_PAGES, lambda survey: len(survey.pages))
        self._lanes = lanes
        self._processes = Processes()

    async def holds_pdf(self, file: MediaFile) -> bool:
        survey = self.surveys.get(file.key)
        return survey.is_pdf if survey else is_pdf(await file.read())

    async def reader(self, file: MediaFile) -> PageReader:
        data = await file.read()
        if is_tiff(data):
            return TiffPages(data, self._lanes, self.limits, file.tenant)
        if is_pdf(data):
            return PdfPages(PdfFile(data, self._processes, self.limits, file.tenant), self._lanes, file.tenant)
        fault = "is neither a PDF nor a TIFF" if data else "is empty"
        raise InvalidMedia(f"The file {fault}. Send an image as `image_url`, and save other documents as PDFs.")

    async def aclose(self) -> None:
        await self._processes.aclose()


class Document:
    """An `OpenFile` of the pages that its caller chose. A PDF that is sent as an image is its first page."""

    def __init__(self, documents: Documents, opening: Opening) -> None:
        self.opening = opening
        self.is_image = opening.file.modality == Modality.IMAGE
        self.description: Description | None = None
        self._documents = documents
        self._selection = Selection("1" if self.is_image else opening.pages, documents.limits.max_document_pages)
        self._chosen: dict[int, Measures] = {}
        self._reader: PageReader | None = None  # Once the file is needed.
        survey = documents.surveys.get(opening.file.key)
        if survey and not self._unmeasured(survey):
            self._choose(survey)

    @property
    def background(self) -> Color:
        return self.opening.background if any(page.is_transparent for page in self._chosen.values()) else b""

    async def count_pixels(self) -> int:
        """A document's pages are never all in memory, so they do not count toward a request's pixels."""
        if not self.is_image:
            return 0
        size = (await self.describe()).size
        return size.width * size.height

    async def describe(self) -> Description:
        if self.description:
            return self.description
        file = self.opening.file
        surveys = self._documents.surveys
        reader = await self._read()
        with self._documents.metrics.stages["decode"].time():
            survey = surveys.get(file.key) or _Survey(isinstance(reader, PdfPages), await reader.count_pages())
            numbers = self._unmeasured(survey)
            measured = dict(zip(numbers, await reader.measure(numbers), strict=True))
        survey = replace(survey, pages=survey.pages | measured)
        if len(survey.pages) <= surveys.maxsize:
            surveys[file.key] = survey
        return self._choose(survey)

    def item(self, page: int) -> Item:
        if page and self.is_image:
            raise has_no_pages(Modality.IMAGE, "rows.page")
        number = page or next(iter(self._chosen))
        if number not in self._chosen:
            raise InvalidRequest(f"Page {page} is not one of those that were described.", "rows.page")
        measures = self._chosen[number]
        background = self.opening.background if measures.is_transparent else b""
        return _PageItem(self, number, Description(measures.size), background)

    async def cutting(self, number: int, size: Size, background: Color) -> Cutting:
        picture_size = self._documents.processor.picture_size(self._chosen[number].size, size)
        return await (await self._read()).cutting(number, picture_size, background)

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    async def _read(self) -> PageReader:
        self._reader = self._reader or await self._documents.reader(self.opening.file)
        return self._reader

    def _unmeasured(self, survey: _Survey) -> list[int]:
        return [number for number in self._selection.numbers(survey.total_pages) if number not in survey.pages]

    def _choose(self, survey: _Survey) -> Description:
        self._chosen = {number: survey.pages[number] for number in self._selection.numbers(survey.total_pages)}
        pages = tuple(Page(number, measures.size) for number, measures in self._chosen.items())
        self.description = Description(
            pages[0].size, pages=() if self.is_image else pages, total_pages=survey.total_pages
        )
        return self.description


@dataclass(frozen=True)
class _PageItem:
    """One page as an `Item`."""

    _document: Document
    _number: int
    own: Description
    _background: Color

    @property
    def opening(self) -> Opening:
        return self._document.opening

    @property
    def key(self) -> bytes:
        return self.opening.file.key + self._number.to_bytes(4) + self._background

    @property
    def page(self) -> int:
        return 0 if self._document.is_image else self._number

    async def cutting(self, size: Size) -> Cutting:
        return await self._document.cutting(self._number, size, self._background)

    def rest(self) -> None:
        pass
