"""A PDF's pages, which PDFium measures and renders in a process of the file's own. Called on the event loop."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import AsyncIterator, Hashable, Sequence
from typing import Any, BinaryIO, NamedTuple

from triptych_common.errors import InvalidMedia
from triptych_common.media import Size
from triptych_common.settings import GIB, EncoderSettings
from triptych_encoder.decoding.documents.processes import MEMORY_BYTES, Crashed, Process, Processes

_SIGNATURE = b"%PDF-"
_MAX_PREAMBLE_BYTES = 1024
_PIXELS_PER_POINT = 2
_MAX_PAGE_PIXELS = 1 << 25  # A little more than A0.
_LONGEST_SIDE = 1 << 15
_QUICK_S = 1.0
_TURN_S = 0.2


class _Request(NamedTuple):
    subject: str  # For errors.
    message: tuple[object, ...]  # A method of the process's reader, and its arguments.
    pixel_bytes: int = 0  # Of the answer.


def is_pdf(data: bytes) -> bool:
    """Some text may come first, as a web server's stray output does. An image that mentions a PDF has a NUL before."""
    start = data.find(_SIGNATURE, 0, _MAX_PREAMBLE_BYTES + len(_SIGNATURE))
    return start >= 0 and b"\0" not in data[:start]


class PdfFile:
    """One stream's PDF, until `close`. It serves one call at a time. Each raises InvalidMedia, and can be cancelled."""

    def __init__(self, data: bytes, processes: Processes, limits: EncoderSettings, tenant: Hashable = "") -> None:
        self._data = data
        self._tenant = tenant
        self._processes = processes
        self._timeout_s = limits.page_timeout
        self._max_pixels = min(_MAX_PAGE_PIXELS, limits.max_image_pixels, limits.max_request_pixels)
        self._file: BinaryIO | None = None  # The data, in memory that any process can be handed.
        self._survey: tuple[int, bool] | None = None

    async def count_pages(self) -> int:
        return (await self._surveyed())[0]

    async def measure(self, numbers: Sequence[int]) -> list[Size]:
        """The pages' own sizes. Nothing is rendered.

        It measures many in one turn. Page by page, many files at once would each lose their process between turns.
        """
        _, has_user_units = await self._surveyed()
        sizes: list[Size] = []
        while len(sizes) < len(numbers):
            async with self._turn() as turn:
                ends_at = time.monotonic() + _TURN_S
                for number in numbers[len(sizes) :]:
                    points = await self._ask(turn, _Request(_page(number), ("measure", number, has_user_units)))
                    sizes.append(self._own_size(*points))
                    if time.monotonic() > ends_at:
                        break
        return sizes

    @contextlib.asynccontextmanager
    async def rendered(self, number: int, size: Size) -> AsyncIterator[bytes]:
        """A page's RGB bytes at that size. The block keeps its place, which bounds the pages that are in memory."""
        request = _Request(_page(number), ("render", number, *size.sides), 3 * size.width * size.height)
        async with self._turn() as turn:
            yield await self._ask(turn, request)

    def close(self) -> None:
        if self._file:
            self._processes.forget(self._file)
            self._file.close()

    def _own_size(self, width: float, height: float) -> Size:
        """Of a page of that many points."""
        scale = min(_PIXELS_PER_POINT, _LONGEST_SIDE / max(width, height), (self._max_pixels / width / height) ** 0.5)
        whole = round if scale == _PIXELS_PER_POINT else math.floor
        return Size(max(1, whole(width * scale)), max(1, whole(height * scale)))

    async def _surveyed(self) -> tuple[int, bool]:
        """The number of pages, and whether any may have a UserUnit."""
        if self._survey is None:
            async with self._turn() as turn:
                self._survey = await self._ask(turn, _Request("The PDF", ("survey",)))
        assert self._survey
        return self._survey

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[contextlib.AsyncExitStack]:
        """Holds a place among the working processes, at first a quick one."""
        async with contextlib.AsyncExitStack() as turn:
            await turn.enter_async_context(self._processes.asking.of(self._tenant))
            await turn.enter_async_context(self._processes.quick)
            yield turn

    async def _ask(self, turn: contextlib.AsyncExitStack, request: _Request) -> Any:
        """The result of a request.

        If it proves slow, the turn moves to a slow place, and the request is stopped until one is free. So a file that
        hangs keeps a quick place for _QUICK_S at most.
        """
        self._file = self._file or await asyncio.to_thread(_in_shared_memory, self._data)
        answering = asyncio.create_task(self._answer(self._file, request))
        try:
            await asyncio.wait([answering], timeout=_QUICK_S)
            if not answering.done():
                await turn.aclose()
                if must_wait := self._processes.slow.locked():
                    answering.cancel()
                await turn.enter_async_context(self._processes.slow)
                if must_wait:
                    answering = asyncio.create_task(self._answer(self._file, request))
            return await answering
        finally:
            answering.cancel()

    async def _answer(self, file: BinaryIO, request: _Request, may_retry: bool = True) -> Any:
        process = await self._processes.take(file)
        try:
            answer = await self._exchange(file, process, request)
        except TimeoutError:
            raise InvalidMedia(
                f"{request.subject} takes more than {self._timeout_s:g} seconds to read (--page-timeout)."
            ) from None
        except Crashed:
            if may_retry and not process.died_of_request:
                return await self._answer(file, request, may_retry=False)
            raise InvalidMedia(
                f"{request.subject} crashed the reader: "
                f"it is damaged, or needs more than {MEMORY_BYTES // GIB} GiB of memory."
            ) from None
        if "refusal" in answer:
            raise InvalidMedia(answer["refusal"])
        return answer["result"]

    async def _exchange(self, file: BinaryIO, process: Process, request: _Request) -> dict[str, Any]:
        """Keeps the process for the next request if all goes well, and otherwise ends it."""
        with contextlib.ExitStack() as ending:
            ending.callback(process.end)
            process.send(request.message)
            async with asyncio.timeout(self._timeout_s):
                answer = await process.answer(request.pixel_bytes)
            if not answer["is_spent"]:
                ending.pop_all()
                self._processes.keep(file, process)
            return answer


def _page(number: int) -> str:
    return f"Page {number} of the PDF"


def _in_shared_memory(data: bytes) -> BinaryIO:
    """A file with no name, which goes with the last process that has it open."""
    file = os.fdopen(os.memfd_create("pdf"), "wb")
    file.write(data)
    file.flush()
    return file
