"""One media file's Encode call."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import Any, cast

import grpc

from triptych.v1 import encoder_pb2 as pb
from triptych_common.errors import InvalidRequest, ModelMismatch, RequestError, Unavailable
from triptych_common.media import Color, Description, Page, Size
from triptych_common.rpc import channels, wire
from triptych_common.rpc.replica import Replica
from triptych_common.rpc.replicas import RETRIABLE, Replicas, Route
from triptych_common.telemetry.tracing import onward_metadata
from triptych_llm.encoder.chunks import EmbeddingChunk, RangeCost, read_chunk, read_cost
from triptych_llm.request import MediaPart

Info = pb.EncoderServiceInfoResponse

PEER = "The encoder service"

_WRONG_EMBEDDINGS = f"{PEER} sent other embeddings than were asked for."
_OTHER_SIZES = (
    f"{PEER} sizes media otherwise than the LLM service. Give both one version and the same --mm-processor-kwargs."
)
_OTHER_BACKGROUND = "The encoder replicas put an image on different backgrounds. Give all the same --media-io-kwargs."
_TOO_OLD = f"{PEER} is too old to know rgba_background_color. Upgrade it."
_NO_ADAPTER = (
    "The adapter {} changes the embeddings of media, and no encoder that serves holds it with the same weights. "
    "Give the encoders the LLM service's version and --lora-modules."
)


class MediaStream:
    """A file's Encode call. It opens when needed, and again on another encoder if it breaks.

    Equal routing keys prefer the same encoder, whose cache may hold the file or some of its tiles. With an adapter,
    only encoders that hold it are called.
    """

    _replica: Replica[Info]  # While there is a call.

    def __init__(self, replicas: Replicas[Info], opening: pb.OpenMedia, part: MediaPart, routing_key: bytes) -> None:
        self.background: Color | None = None  # As the first description gave it. Every later call must agree.
        self._replicas = replicas
        self._opening = opening
        self._part = part
        self._routing_key = routing_key
        self._call: Any = None
        self._trace = onward_metadata()
        self._description: Description | None = None  # Once the call has given it.
        self._awaits_decode = False  # Whether the call has stopped after the header.
        self._in_use = asyncio.Lock()  # A request may hold one file several times.

    async def read_header(self) -> pb.MediaHeader:
        """What the file's header says. Call it first, if at all. The encoder decodes nothing until `describe`."""
        opening = pb.OpenMedia(header_first=True)
        opening.MergeFrom(self._opening)
        async with self._in_use:
            route = self._route()
            while True:
                async with self._attempt(route):
                    await self._start(opening)
                    reply = await self._receive("header", "description")
                    self._awaits_decode = reply.HasField("header")
                    if not self._awaits_decode:  # An older encoder, which has no limit either.
                        self._description = self._read_description(reply)
                    return reply.header

    async def describe(self) -> Description:
        """What the encoder found when it decoded the file."""
        async with self._in_use:
            route = self._route()
            while True:
                async with self._attempt(route):
                    return await self._open()

    async def fetch(
        self, page: int, size: Size, num_embeddings: int, start: int, end: int
    ) -> AsyncGenerator[EmbeddingChunk | RangeCost, None]:
        """The embeddings [start, end) of the `num_embeddings` at `size`, once and in order, with their cost.

        `page` is 0 except in a document.

        The last chunk is held back until the encoder has confirmed that number. So no answer, and no prefix hit that
        would spare the encoder, ever rests on an item that the two services lay out differently.
        """
        async with self._in_use:
            route = self._route()
            while True:
                async with self._attempt(route):
                    # The rate of a list of frames changes no embedding, so the encoder is not told of it.
                    untimed = replace(size, duration_s=(await self._open()).size.duration_s)
                    wanted = pb.RowRange(size=wire.write_size(untimed), start=start, end=end, page=page)
                    await self._send(pb.EncodeRequest(rows=wanted))
                    chunk = await self._receive_chunk(start, end)
                    while chunk.end < end:
                        start = chunk.end
                        yield chunk
                        chunk = await self._receive_chunk(start, end)
                    done = (await self._receive("done")).done
                    if done.total_rows != num_embeddings:
                        raise ModelMismatch(_OTHER_SIZES)
                    yield read_cost(done)
                    yield chunk
                    return

    def close(self) -> None:
        """Stops the encoder's work on the file, and lets it drop the file."""
        if self._call is not None:
            self._call.cancel()
            self._call = None

    def _route(self) -> Route[Info]:
        return Route(self._replicas, self._eligible, lambda: self._routing_key)

    def _eligible(self) -> list[Replica[Info]]:
        if not (wanted := self._opening.adapter_fingerprint):
            return self._replicas.all
        known = ((replica, replica.info) for replica in self._replicas.all if replica.info)
        return [replica for replica, info in known if any(held.fingerprint == wanted for held in info.adapters)]

    async def _next_replica(self, route: Route[Info]) -> Replica[Info]:
        try:
            return await route.next()
        except Unavailable:
            if self._eligible():
                raise
            if self._replicas.serving():
                raise ModelMismatch(_NO_ADAPTER.format(self._opening.adapter)) from None
            raise self._replicas.why_not(self._replicas.all) from None

    @contextlib.asynccontextmanager
    async def _attempt(self, route: Route[Info]) -> AsyncIterator[None]:
        """Chooses an encoder for the block, and swallows a failure that another may not have, until none is left."""
        if is_fresh := self._call is None:
            self._replica = await self._next_replica(route)
        try:
            with self._replica.busy():
                yield
        except RETRIABLE as error:
            self.close()
            if is_fresh:  # An older call may have broken while idle, and its encoder be back.
                route.failed(self._replica, error)
        except RequestError as error:
            raise error.at(self._part.param) from None
        except asyncio.CancelledError:
            self.close()  # Or the rest of this reply would be taken for the next.
            raise

    async def _open(self) -> Description:
        """Starts a call, unless there is one, and takes it as far as the description."""
        if self._call is None:
            await self._start(self._opening)
        if self._awaits_decode:
            self._awaits_decode = False
            await self._send(pb.EncodeRequest(decode=pb.StartDecoding()))
        if self._description is None:
            self._description = self._read_description(await self._receive("description"))
        return self._description

    def _read_description(self, reply: pb.EncodeResponse) -> Description:
        """Raises ModelMismatch unless the encoder sees the pixels, and has the adapter, that the request means."""
        found = reply.description
        if self._opening.media_io_kwargs and not found.took_kwargs:
            raise ModelMismatch(_TOO_OLD)
        if self._opening.adapter and not found.took_adapter:  # Another encoder has taken the address since its Info.
            raise ModelMismatch(_NO_ADAPTER.format(self._opening.adapter))
        if self.background not in (None, found.background):
            raise ModelMismatch(_OTHER_BACKGROUND)
        self.background = found.background
        pages = tuple(Page(page.number, wire.read_size(page.size)) for page in found.pages)
        return Description(
            wire.read_size(found.size),
            found.loudness,
            voice_loudness=found.voice_loudness,
            pages=pages,
            total_pages=found.total_pages,
        )

    async def _start(self, opening: pb.OpenMedia) -> None:
        self._call = self._replica.call("Encode", trace=self._trace)
        self._description = None
        self._awaits_decode = False
        await self._send(pb.EncodeRequest(open=opening))

    async def _send(self, request: pb.EncodeRequest) -> None:
        with contextlib.suppress(RequestError, asyncio.InvalidStateError):  # The next read tells why.
            await self._replica.reply(self._call.write(request))

    async def _receive_chunk(self, start: int, end: int) -> EmbeddingChunk:
        try:
            chunk = (await self._receive("rows", "done")).rows
        except InvalidRequest:  # The size and the range are this service's choice, and no fault of the user's.
            raise ModelMismatch(_OTHER_SIZES) from None
        if chunk.start != start or not 0 < chunk.count <= end - start:
            raise Unavailable(_WRONG_EMBEDDINGS)
        return read_chunk(chunk)

    async def _receive(self, *kinds: str) -> pb.EncodeResponse:
        """The next message of one of these kinds. On the way, it sends the file if asked."""
        while True:
            reply: Any = await self._replica.reply(self._call.read())
            if reply is grpc.aio.EOF:
                raise Unavailable(f"{PEER} ended the stream early.")
            if reply.WhichOneof("message") in kinds:
                return cast(pb.EncodeResponse, reply)
            if reply.HasField("rows"):
                raise Unavailable(_WRONG_EMBEDDINGS)
            if reply.HasField("data_needed"):
                for at in range(0, len(self._part.data), channels.CHUNK_BYTES):
                    piece = self._part.data[at : at + channels.CHUNK_BYTES]
                    await self._send(pb.EncodeRequest(data=pb.MediaData(data=piece)))
