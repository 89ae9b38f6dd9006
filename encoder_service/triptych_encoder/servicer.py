"""The gRPC side of the encoder service: checks requests, and translates between protobuf and the Encoder."""

import contextlib
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import grpc
import torch

from triptych.v1 import encoder_pb2 as pb
from triptych_common.byte_budget import ByteBudget
from triptych_common.errors import InvalidRequest, ModelMismatch, TooLarge, Unsupported, quoted
from triptych_common.media import Color, Description, Detail, Modality, Size
from triptych_common.models.families import MediaProcessor
from triptych_common.rpc import channels, status, wire
from triptych_common.telemetry.tracing import Tracer
from triptych_encoder.caller import Caller
from triptych_encoder.decoding.frame_lists import FrameList
from triptych_encoder.encoder import Encoder, RangeCost
from triptych_encoder.items import Item, OpenFile, Opening
from triptych_encoder.library import MediaLibrary
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.towers import BASE

logger = logging.getLogger(__name__)

DATA_TYPES = {
    torch.float32: pb.DATA_TYPE_FLOAT32,
    torch.float16: pb.DATA_TYPE_FLOAT16,
    torch.bfloat16: pb.DATA_TYPE_BFLOAT16,
}
_MAX_ID_CHARS = 256
_SILENCE_S = 0.1  # A caller that has sent nothing for so long waits for a reply, and can be told of an error.


@dataclass
class EncoderServicer:
    """The calls of triptych.v1.EncoderService, whose protocol encoder.proto describes. A row there is an embedding."""

    _library: MediaLibrary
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

    async def Encode(self, requests: AsyncIterator[pb.EncodeRequest], context: status.Context) -> None:
        async with status.reporting_errors(context), status.heard_out(requests, _SILENCE_S):
            opening = self._check_opening(await context.read())
            processor = self._processor.for_request(opening.mm_processor_kwargs, opening.media_io_kwargs)
            adapter = self._adapter(opening)
            started = time.perf_counter()
            with (
                self._tracer.serving("Encode", context.invocation_metadata(), opening.request_id[:_MAX_ID_CHARS]),
                self._budget.claim() as hold_bytes,
            ):
                caller = Caller(context, opening, hold_bytes)
                file = await self._library.open(Opening(caller, processor.background, adapter, opening.pages))
                with contextlib.closing(file):
                    if opening.header_first:
                        was_known = file.description is not None
                        await context.write(pb.EncodeResponse(header=await self._header(file)))
                        if not was_known and not await caller.may_decode():
                            return
                    described = await file.describe()
                    description = _description(described, file.background)
                    self._tracer.stage("decode media", started, time.perf_counter(), {"modality": str(caller.modality)})
                    logger.debug("opened %s of %d bytes", caller.modality, opening.size_bytes)
                    description.took_kwargs = processor is not self._processor
                    description.took_adapter = bool(opening.adapter or opening.adapter_fingerprint)
                    description.tower_fingerprint = self._info.tower_fingerprint
                    description.adapter_fingerprint = adapter
                    await context.write(pb.EncodeResponse(description=description))
                    if described.pages:
                        processor = processor.among([page.size for page in described.pages])
                    while (wanted := await caller.next_range()) is not None:
                        item = file.item(wanted.page)
                        await self._send_range(context, item, self._size(processor, item.own, wanted), wanted)

    def _check_opening(self, first: Any) -> pb.OpenMedia:
        if first is grpc.aio.EOF or not first.HasField("open"):
            raise InvalidRequest("A stream starts with `open`.")
        opening: pb.OpenMedia = first.open
        self._check_fingerprints(opening)
        modality = wire.read_modality(opening.modality, "open.modality")
        if (Modality.IMAGE if modality == Modality.DOCUMENT else modality) not in self._processor.modalities:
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

    async def _header(self, file: OpenFile) -> pb.MediaHeader:
        return pb.MediaHeader(
            pixels=await file.count_pixels(), max_request_pixels=self._library.limits.max_request_pixels
        )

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
            page=item.page,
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


def _description(described: Description, background: Color) -> pb.MediaDescription:
    """The fields that tell of the file."""
    return pb.MediaDescription(
        size=wire.write_size(described.size),
        loudness=described.loudness,
        voice_loudness=described.voice_loudness,
        background=background,
        pages=[pb.Page(number=page.number, size=wire.write_size(page.size)) for page in described.pages],
        total_pages=described.total_pages,
        frame_list=isinstance(described, FrameList),
    )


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
