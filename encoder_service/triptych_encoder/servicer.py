"""The gRPC side of the encoder service: checks requests, and translates between protobuf and the Encoder."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import grpc
import torch

from triptych.v1 import encoder_pb2 as pb
from triptych_common.byte_budget import ByteBudget
from triptych_common.errors import InvalidMedia, InvalidRequest, ModelMismatch, TooLarge, Unsupported, quoted
from triptych_common.media import Description, Detail, Modality, Size
from triptych_common.models.families import MediaProcessor
from triptych_common.rpc import channels, status, wire
from triptych_common.telemetry.tracing import Tracer
from triptych_encoder.decoding.frame_lists import FrameList
from triptych_encoder.encoder import Encoder, Item, RangeCost
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.towers import BASE

logger = logging.getLogger(__name__)

DATA_TYPES = {
    torch.float32: pb.DATA_TYPE_FLOAT32,
    torch.float16: pb.DATA_TYPE_FLOAT16,
    torch.bfloat16: pb.DATA_TYPE_BFLOAT16,
}
_MAX_WAITING_RANGES = 4096
_MAX_ID_CHARS = 256


class _Caller:
    """The incoming side of one Encode stream, and the MediaFile that it carries.

    The file's pieces and requests for ranges may interleave, so each kind is kept while the other is awaited.
    """

    def __init__(self, context: status.Context, opening: pb.OpenMedia, hold_bytes: Callable[[int], None]) -> None:
        self.modality = wire.read_modality(opening.modality)
        self.salt = hashlib.sha256(opening.cache_salt.encode()).digest()
        self.key = hashlib.sha256(opening.sha256 + self.salt).digest()
        self._sha256 = opening.sha256
        self._context = context
        self._hold_bytes = hold_bytes
        self._missing_bytes = opening.size_bytes
        self._unclaimed_bytes = opening.size_bytes
        self._pieces: list[bytes] = []
        self._data: bytes | None = None
        self._ranges: deque[pb.RowRange] = deque()
        self._may_decode = False

    async def read(self) -> bytes:
        if self._data is None:
            if self._missing_bytes:
                self._claim()
                await self._context.write(pb.EncodeResponse(data_needed=pb.DataNeeded()))
            while self._missing_bytes:
                if not await self._receive():
                    raise InvalidMedia(f"The stream ended {self._missing_bytes} bytes short of size_bytes.")
            data = b"".join(self._pieces)
            self._pieces = []
            if (await asyncio.to_thread(hashlib.sha256, data)).digest() != self._sha256:
                raise InvalidMedia("The data does not match its sha256.")
            self._data = data
        return self._data

    async def may_decode(self) -> bool:
        """Waits until the caller says to decode the file, or asks for a range. False if it closes its side first."""
        while not (self._may_decode or self._ranges):
            if not await self._receive():
                return False
        return True

    async def next_range(self) -> pb.RowRange | None:
        """The next range of embeddings that the caller asks for, or None once it has closed its side."""
        while not self._ranges:
            if not await self._receive():
                return None
        return self._ranges.popleft()

    def _claim(self) -> None:
        """Takes the whole file's size from the byte budget.

        This comes before the data is asked for, since a caller in mid-write would not learn why it was refused.
        """
        self._hold_bytes(self._unclaimed_bytes)
        self._unclaimed_bytes = 0

    async def _receive(self) -> bool:
        """Reads one message and keeps its content. Returns false at the end of the stream."""
        request: Any = await self._context.read()
        if request is grpc.aio.EOF:
            return False
        match request.WhichOneof("message"):
            case "data" if len(piece := request.data.data) <= self._missing_bytes:
                self._claim()
                self._pieces += [piece] if piece else []
                self._missing_bytes -= len(piece)
            case "data":
                raise InvalidMedia("The data is longer than size_bytes.")
            case "rows" if len(self._ranges) < _MAX_WAITING_RANGES:
                self._ranges.append(request.rows)
            case "rows":
                raise InvalidRequest(f"More than {_MAX_WAITING_RANGES} ranges came before the data.")
            case "decode":
                self._may_decode = True
            case _:
                raise InvalidRequest("After `open`, a stream takes only `data`, `decode` and `rows`.")
        return True


@dataclass
class EncoderServicer:
    """The calls of triptych.v1.EncoderService, whose protocol encoder.proto describes. A row there is an embedding."""

    _encoder: Encoder
    _processor: MediaProcessor
    _tensor_names: Sequence[str]
    _info: pb.EncoderServiceInfoResponse
    _budget: ByteBudget
    _metrics: EncoderMetrics
    _tracer: Tracer

    async def Info(
        self, request: pb.EncoderServiceInfoRequest, context: status.Context
    ) -> pb.EncoderServiceInfoResponse:
        return self._info

    async def Metrics(
        self, request: pb.EncoderServiceMetricsRequest, context: status.Context
    ) -> pb.EncoderServiceMetricsResponse:
        return pb.EncoderServiceMetricsResponse(text=self._metrics.text())

    async def Encode(self, requests: object, context: status.Context) -> None:
        async with status.reporting_errors(context):
            opening = self._check_opening(await context.read())
            processor = self._processor.for_request(opening.mm_processor_kwargs, opening.media_io_kwargs)
            adapter = self._adapter(opening)
            started = time.perf_counter()
            with (
                self._tracer.serving("Encode", context.invocation_metadata(), opening.request_id[:_MAX_ID_CHARS]),
                self._budget.claim() as hold_bytes,
            ):
                caller = _Caller(context, opening, hold_bytes)
                with self._encoder.open(caller, processor.background, adapter) as item:
                    if opening.header_first:
                        await context.write(pb.EncodeResponse(header=await self._header(item)))
                        if not item.description and not await caller.may_decode():
                            return
                    described = await self._encoder.describe(item)
                    self._tracer.stage("decode media", started, time.perf_counter(), {"modality": str(caller.modality)})
                    logger.debug("opened %s of %d bytes", caller.modality, opening.size_bytes)
                    description = pb.MediaDescription(
                        size=wire.write_size(described.size),
                        loudness=described.loudness,
                        background=item.background,
                        took_kwargs=processor is not self._processor,
                        took_adapter=bool(opening.adapter or opening.adapter_fingerprint),
                        frame_list=isinstance(described, FrameList),
                        tower_fingerprint=self._info.tower_fingerprint,
                        adapter_fingerprint=adapter,
                    )
                    await context.write(pb.EncodeResponse(description=description))
                    while (wanted := await caller.next_range()) is not None:
                        await self._send_range(context, item, self._size(processor, described, wanted), wanted)

    def _check_opening(self, first: Any) -> pb.OpenMedia:
        if first is grpc.aio.EOF or not first.HasField("open"):
            raise InvalidRequest("A stream starts with `open`.")
        opening: pb.OpenMedia = first.open
        self._check_fingerprints(opening)
        if (modality := wire.read_modality(opening.modality, "open.modality")) not in self._processor.modalities:
            raise Unsupported(
                f"This model takes {', '.join(self._processor.modalities)}, not {modality}.", "open.modality"
            )
        if len(opening.sha256) != hashlib.sha256().digest_size:
            raise InvalidRequest("sha256 must be the 32 bytes of the digest.", "open.sha256")
        if opening.size_bytes > self._info.max_media_bytes:
            raise TooLarge(f"The file is over {self._info.max_media_bytes:,} bytes (--max-request-size).")
        return opening

    def _check_fingerprints(self, opening: pb.OpenMedia) -> None:
        model = self._info.model
        same_tower = opening.tower_fingerprint in ("", self._info.tower_fingerprint)
        same_checkpoint = opening.model_fingerprint in ("", model.fingerprint) or not model.fingerprint
        if not (same_tower and same_checkpoint):
            raise ModelMismatch(f"The encoder holds {model.name}, which is not its caller's checkpoint.")
        if opening.model_fingerprint and not (model.fingerprint or opening.tower_fingerprint):
            raise ModelMismatch(
                f"The encoder has only the tower's files of {model.name}, so it cannot check model_fingerprint. "
                "Send tower_fingerprint, or give it all the files."
            )

    def _adapter(self, opening: pb.OpenMedia) -> str:
        """The fingerprint of the adapter that the stream asks for. Raises ModelMismatch if that is not held."""
        if fingerprint := opening.adapter_fingerprint:
            if all(held.fingerprint != fingerprint for held in self._info.adapters):
                raise ModelMismatch(f"The encoder holds no adapter with the fingerprint {quoted(fingerprint)}.")
            return fingerprint
        by_name = {"": BASE} | {held.name: held.fingerprint for held in self._info.adapters}
        if opening.adapter not in by_name:
            raise ModelMismatch(f"The encoder holds no adapter named {quoted(opening.adapter)} (--lora-modules).")
        return by_name[opening.adapter]

    async def _header(self, item: Item) -> pb.MediaHeader:
        pixels = await self._encoder.count_pixels(item) if item.file.modality == Modality.IMAGE else 0
        return pb.MediaHeader(pixels=pixels, max_request_pixels=self._encoder.limits.max_request_pixels)

    def _size(self, processor: MediaProcessor, described: Description, wanted: pb.RowRange) -> Size:
        """The size that a range asks for. `processor` is the stream's own."""
        if not wanted.HasField("size"):
            return _size_for_detail(processor, described, wire.read_detail(wanted.detail))
        if not self._processor.allows(described.size, size := wire.read_size(wanted.size)):
            raise InvalidRequest(f"This model cannot take this {described.size.modality} at that size.", "rows.size")
        return size

    async def _send_range(self, context: status.Context, item: Item, size: Size, wanted: pb.RowRange) -> None:
        """Streams one range of the item's embeddings in chunks, and then what the range cost."""
        total = self._processor.num_tokens(size)
        start = wanted.start
        end = wanted.end if wanted.HasField("end") else total
        if not start < end <= total:
            raise InvalidRequest(f"The range [{start}, {end}) is not within the item's {total} embeddings.", "rows")
        cost = RangeCost()
        started = time.perf_counter()
        position = start
        async with contextlib.aclosing(self._encoder.embeddings(item, size, start, end, cost)) as tiles:
            async for tile in tiles:
                for embeddings in tile.split(max(1, channels.CHUNK_BYTES // tile[0].nbytes)):
                    await context.write(pb.EncodeResponse(rows=_chunk(position, embeddings, self._tensor_names)))
                    position += len(embeddings)
        done = pb.RangeDone(
            total_rows=total,
            cached=cost.cached,
            preprocess_ms=cost.preprocess_s * 1e3,
            encode_ms=cost.tower_s * 1e3,
            tiles=cost.tiles,
            reused_tiles=cost.reused_tiles,
            size=wire.write_size(size),
        )
        attributes = {
            "rows": end - start,
            "cached": done.cached,
            "tiles": done.tiles,
            "reused_tiles": done.reused_tiles,
            "preprocess_ms": done.preprocess_ms,
            "encode_ms": done.encode_ms,
        }
        self._tracer.stage("encode rows", started, time.perf_counter(), attributes)
        await context.write(pb.EncodeResponse(done=done))


def _size_for_detail(processor: MediaProcessor, described: Description, detail: Detail) -> Size:
    """A frame list's rate helps to choose its frames. It changes no embedding, so it stays out of the size."""
    original = processor.timed(described.size) if isinstance(described, FrameList) else described.size
    return replace(processor.sizes(original, detail)[0], duration_s=described.size.duration_s)


def _chunk(start: int, embeddings: torch.Tensor, names: Sequence[str]) -> pb.RowChunk:
    """The message for some embeddings. The tower gives its named tensors side by side, and here they part."""
    chunk = pb.RowChunk(start=start, count=len(embeddings))
    for name, part in zip(names, embeddings.chunk(len(names), dim=1), strict=True):
        data = part.view(torch.uint8).numpy().tobytes()
        chunk.tensors.add(name=name, dtype=DATA_TYPES[part.dtype], shape=part.shape, data=data)
    return chunk
