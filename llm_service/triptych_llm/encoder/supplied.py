"""Embeddings that a request brings, in place of a file. They are checked, since the kernels check no bounds."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from triptych.v1 import encoder_pb2, llm_pb2
from triptych_common.errors import InvalidMedia, RequestError
from triptych_common.media import SAMPLE_RATE, Color, Modality, Page, Size
from triptych_common.models.families import MediaProcessor
from triptych_common.rpc import wire
from triptych_llm.encoder.chunks import DATA_TYPES, EmbeddingChunk, read_chunk
from triptych_llm.encoder.shape import EmbeddingShape
from triptych_llm.inputs.items import SuppliedDescription
from triptych_llm.request import MediaPart

_LONGEST_S = 86_400
_MOST_FRAMES = 1000 * _LONGEST_S
_MOST_FRAMES_PER_EMBEDDING = 2
_EXPONENT_BITS = {  # With all of them set, a number is NaN or infinite.
    encoder_pb2.DATA_TYPE_FLOAT32: np.array(0x7F80_0000, "<u4"),
    encoder_pb2.DATA_TYPE_FLOAT16: np.array(0x7C00, "<u2"),
    encoder_pb2.DATA_TYPE_BFLOAT16: np.array(0x7F80, "<u2"),
}


class Expected(NamedTuple):
    """What this service's own encoders would give for a request."""

    processor: MediaProcessor
    shape: EmbeddingShape
    tower_fingerprint: str
    adapter_fingerprint: str


class _Range(NamedTuple):
    chunks: list[encoder_pb2.RowChunk]
    done: encoder_pb2.RangeDone


class SuppliedMedia:
    """A part's own embeddings, which it gives as a MediaStream gives an encoder's."""

    background: Color = b""

    def __init__(self, part: MediaPart, expected: Expected) -> None:
        self._part = part
        self._expected = expected
        self._chunks: dict[int, list[EmbeddingChunk]] = {}  # By page.

    async def describe(self) -> SuppliedDescription:
        """Raises InvalidMedia unless the embeddings are whole, finite and this model's."""
        try:
            return await asyncio.to_thread(self._read)
        except RequestError as error:
            raise error.at(self._part.param) from None

    async def fetch(
        self, page: int, size: Size, num_embeddings: int, start: int, end: int
    ) -> AsyncGenerator[EmbeddingChunk, None]:
        for chunk in self._chunks[page]:
            if chunk.start < end and chunk.end > start:
                first = max(start, chunk.start)
                yield EmbeddingChunk(first, chunk.embeddings[first - chunk.start : end - chunk.start])

    def close(self) -> None:
        self._chunks = {}

    def _read(self) -> SuppliedDescription:
        responses = llm_pb2.MediaEmbeddings.FromString(self._part.data).responses
        described = self._description(responses)
        ranges = list(_ranges(responses))
        originals = {page.number: page.size for page in described.pages} or {0: described.size}
        numbers = [each.done.page for each in ranges]
        _require(bool(ranges), "have no range")
        _require(len(set(numbers)) == len(numbers), "have two ranges for one item or page")
        _require(originals.keys() >= set(numbers), "have a range for a page that was not described")
        pages = tuple(Page(number, wire.read_size(originals[number])) for number in numbers)
        sizes = tuple(wire.read_size(each.done.size) for each in ranges)
        for page, size, each in zip(pages, sizes, ranges, strict=True):
            self._check_size(page.size, size, self._count_embeddings(each.chunks))
            self._chunks[page.number] = [read_chunk(chunk) for chunk in each.chunks]
        return SuppliedDescription(
            pages[0].size,
            encoded_at=sizes,
            is_frame_list=described.frame_list,
            pages=pages if self._part.is_document else (),
            total_pages=described.total_pages,
        )

    def _description(self, responses: Iterable[encoder_pb2.EncodeResponse]) -> encoder_pb2.MediaDescription:
        found = [each.description for each in responses if each.HasField("description")]
        _require(len(found) == 1, "need the one description that Encode gave with them")
        described = found[0]
        _require(bool(described.tower_fingerprint), "do not name their model, so their encoder needs an upgrade")
        _require(described.tower_fingerprint == self._expected.tower_fingerprint, "are another model's")
        is_own_adapter = described.adapter_fingerprint == self._expected.adapter_fingerprint
        _require(is_own_adapter, "were not encoded with the adapter, or the base, that `model` names")
        _require(bool(described.pages) == self._part.is_document, "are not of the part's modality")
        _require(all(page.number for page in described.pages), "have a page with no number")
        return described

    def _count_embeddings(self, chunks: Sequence[encoder_pb2.RowChunk]) -> int:
        count = 0
        for chunk in chunks:
            _require(chunk.start == count and chunk.count > 0, f"have a gap or an overlap at row {count}")
            names = self._expected.shape.tensor_names
            _require([tensor.name for tensor in chunk.tensors] == names, f"need the tensors {', '.join(names)}")
            for tensor in chunk.tensors:
                _require(tensor.dtype == chunks[0].tensors[0].dtype, "mix data types")
                _check_tensor(tensor, chunk.count, self._expected.shape.hidden_size)
            count += chunk.count
        return count

    def _check_size(self, original: Size, size: Size, count: int) -> None:
        processor = self._expected.processor
        _require(original.modality == size.modality == self._part.modality, "are not of the part's modality")
        _require(_is_possible(original), "have a description that no file has")
        # Counting takes time for each frame and window, so the rows that came bound those first.
        is_modest = size.frames <= _MOST_FRAMES_PER_EMBEDDING * count and size.samples <= SAMPLE_RATE * count
        _require(is_modest and processor.allows(original, size), "have a size that this model does not take")
        needed = processor.num_tokens(size)
        _require(count == needed, f"have {count} rows, where their size has {needed}")


def _ranges(responses: Iterable[encoder_pb2.EncodeResponse]) -> Iterator[_Range]:
    chunks: list[encoder_pb2.RowChunk] = []
    for response in responses:
        if response.HasField("rows"):
            chunks.append(response.rows)
        elif response.HasField("done"):
            yield _Range(chunks, response.done)
            chunks = []
    _require(not chunks, "end without their RangeDone")


def _check_tensor(tensor: encoder_pb2.Tensor, count: int, hidden_size: int) -> None:
    _require(tensor.dtype in DATA_TYPES, "have an unknown data type")
    _require(tensor.shape == [count, hidden_size], f"need the shape [{count}, {hidden_size}]")
    exponent = _EXPONENT_BITS[tensor.dtype]
    data = tensor.data
    _require(len(data) == count * hidden_size * exponent.itemsize, "have other data than their shape says")
    _require(exponent not in np.bitwise_and(np.frombuffer(data, exponent.dtype), exponent), "hold NaN or infinity")


def _is_possible(original: Size) -> bool:
    if original.modality == Modality.AUDIO:
        return original == Size(samples=original.samples)
    plain = Size(*original.sides, original.frames, original.duration_s if original.frames else 0.0)
    is_bounded = original.frames <= _MOST_FRAMES and 0 <= original.duration_s <= _LONGEST_S
    return original == plain and is_bounded and min(original.sides) > 0


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise InvalidMedia(f"The embeddings {fault}.")
