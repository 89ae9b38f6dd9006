"""Opens a caller's file as what it is."""

from triptych_common.media import Modality
from triptych_common.models.families import MediaProcessor
from triptych_common.settings import EncoderSettings
from triptych_encoder.decoding.documents import selection
from triptych_encoder.documents import Document, Documents
from triptych_encoder.files import Files, SingleItem
from triptych_encoder.items import OpenFile, Opening, has_no_pages
from triptych_encoder.lanes import Lanes
from triptych_encoder.metrics import EncoderMetrics


class MediaLibrary:
    """The files that the encoder knows, and its means of reading new ones, until `aclose`."""

    def __init__(self, processor: MediaProcessor, limits: EncoderSettings, metrics: EncoderMetrics) -> None:
        self.limits = limits
        lanes = Lanes()
        self._files = Files(lanes, limits, metrics, processor.pairs_frames)
        self._documents = Documents(lanes, limits, metrics, processor)

    async def open(self, opening: Opening) -> OpenFile:
        """The caller must close it. An image that is not known is read at once, since it may prove to be a PDF."""
        file = opening.file
        if file.modality == Modality.DOCUMENT:
            return Document(self._documents, opening)
        if opening.pages:
            raise has_no_pages(file.modality, selection.PARAM)
        if file.modality == Modality.IMAGE and not self._files.known(file) and await self._documents.holds_pdf(file):
            return Document(self._documents, opening)
        return SingleItem(self._files, opening)

    async def aclose(self) -> None:
        await self._documents.aclose()
