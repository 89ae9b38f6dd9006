"""The calling side of EncoderService."""

import asyncio
import contextlib
import hashlib
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import grpc
import numpy as np
import torch

from triptych.v1 import encoder_pb2 as pb
from triptych.v1 import encoder_pb2_grpc
from triptych_common import rpc, wire
from triptych_common.errors import ModelMismatch, RequestError, Unavailable
from triptych_common.families import MediaRules
from triptych_common.media import Description, Size
from triptych_common.tracing import onward_metadata
from triptych_llm.request import MediaPart

Result = TypeVar("Result")

_PEER = "The encoder service"
_DATA_TYPES = {
    pb.DATA_TYPE_FLOAT32: torch.float32,
    pb.DATA_TYPE_FLOAT16: torch.float16,
    pb.DATA_TYPE_BFLOAT16: torch.bfloat16,
}


class RangeCost(NamedTuple):
    cached: bool
    preprocess_s: float
    encode_s: float


class EncoderPool:
    def __init__(self, addresses: Sequence[str], fingerprint: str, rules: MediaRules | None) -> None:
        self.seconds_per_token = 0.0  # In the tower: a moving average, or zero until one has been encoded.
        self._fingerprint, self._rules = fingerprint, rules
        self._channels = {address: rpc.open_channel(address) for address in addresses}
        self._stubs: dict[str, Any] = {
            address: encoder_pb2_grpc.EncoderServiceStub(channel) for address, channel in self._channels.items()
        }

    def stream(self, part: MediaPart, sha256: bytes, request_id: str) -> "MediaStream":
        """An item always prefers the same encoder, whose cache may hold it."""
        opening = pb.OpenMedia(
            modality=wire.MODALITIES[part.modality],
            sha256=sha256,
            size_bytes=len(part.data),
            model_fingerprint=self._fingerprint,
            request_id=request_id,
        )
        order = sorted(self._stubs, key=lambda address: hashlib.sha256(sha256 + address.encode()).digest())
        return MediaStream([self._stubs[address] for address in order], opening, part)

    async def survey(self, timeout_s: float, wait: bool = False) -> dict[str, pb.EncoderServiceInfoResponse | str]:
        """Each encoder's description, or what is wrong with it."""

        async def ask(stub: Any) -> pb.EncoderServiceInfoResponse | str:
            try:
                info: pb.EncoderServiceInfoResponse = await stub.Info(
                    pb.EncoderServiceInfoRequest(), timeout=timeout_s, wait_for_ready=wait
                )
            except grpc.aio.AioRpcError as failure:
                return rpc.received_error(failure, _PEER).message
            same = info.model.fingerprint == self._fingerprint
            return info if same else f"{_PEER} holds another checkpoint, {info.model.name}."

        return dict(zip(self._stubs, await asyncio.gather(*map(ask, self._stubs.values())), strict=True))

    async def metrics(self, timeout_s: float) -> dict[str, str]:
        """Of each encoder that answers."""
        calls = (stub.Metrics(pb.EncoderServiceMetricsRequest(), timeout=timeout_s) for stub in self._stubs.values())
        replies = zip(self._stubs, await asyncio.gather(*calls, return_exceptions=True), strict=True)
        return {address: reply.text for address, reply in replies if not isinstance(reply, BaseException)}

    def record_speed(self, size: Size, rows: int, cost: RangeCost) -> None:
        if self._rules and cost.encode_s and rows == self._rules.stored_rows(size):
            measured = cost.encode_s / self._rules.rows(size)
            self.seconds_per_token += (measured - self.seconds_per_token) / (8 if self.seconds_per_token else 1)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close(None) for channel in self._channels.values()))


class MediaStream:
    """One item's Encode call. It opens when needed, and again on another encoder if it breaks."""

    def __init__(self, stubs: Sequence[Any], opening: pb.OpenMedia, part: MediaPart) -> None:
        self._stubs, self._opening, self._part = stubs, opening, part
        self._call: Any = None
        self._metadata = onward_metadata()
        self._description = Description(Size())
        self._in_use = asyncio.Lock()  # A request may hold one file several times.

    async def describe(self) -> Description:
        async def described() -> Description:
            return self._description

        return await self._with_failover(described)

    async def fetch(self, size: Size, start: int, end: int, deliver: Callable[[int, torch.Tensor], None]) -> RangeCost:
        """Calls `deliver(first row, embeddings)` for each chunk of the range, once and in order."""

        async def remaining_rows() -> RangeCost:
            nonlocal start
            if start == end:  # The last call broke just before its RangeDone.
                return RangeCost(False, 0.0, 0.0)
            await self._send(pb.EncodeRequest(rows=pb.RowRange(size=wire.write_size(size), start=start, end=end)))
            while (reply := await self._receive("rows", "done")).HasField("rows"):
                if reply.rows.start != start or start + reply.rows.count > end:
                    break
                deliver(start, _embeddings(reply.rows))
                start += reply.rows.count
            if start != end or not reply.HasField("done"):
                raise Unavailable(f"{_PEER} sent other rows than were asked for.")
            return RangeCost(reply.done.cached, reply.done.preprocess_ms / 1e3, reply.done.encode_ms / 1e3)

        return await self._with_failover(remaining_rows)

    def close(self) -> None:
        """Stops the encoder's work on the item, and lets it drop the file."""
        if self._call is not None:
            self._call.cancel()
            self._call = None

    async def _with_failover(self, exchange: Callable[[], Awaitable[Result]]) -> Result:
        async with self._in_use:
            failure: RequestError = Unavailable("No encoder service is configured.")
            for stub in ([] if self._call is None else [None]) + [*self._stubs]:
                try:
                    if stub is not None:
                        self._call = stub.Encode(metadata=self._metadata)
                        await self._send(pb.EncodeRequest(open=self._opening))
                        told = (await self._receive("description")).description
                        self._description = Description(wire.read_size(told.size), told.loudness)
                    return await exchange()
                except (Unavailable, ModelMismatch) as error:
                    self.close()
                    failure = error
                except RequestError as error:
                    raise error.at(self._part.param) from None
            raise failure

    async def _send(self, request: pb.EncodeRequest) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # The next read tells why.
            await self._call.write(request)

    async def _receive(self, *kinds: str) -> pb.EncodeResponse:
        """The next message of one of these kinds. On the way, it sends the file if asked."""
        while True:
            try:
                reply: Any = await self._call.read()
            except grpc.aio.AioRpcError as failure:
                raise rpc.received_error(failure, _PEER) from None
            if reply is grpc.aio.EOF:
                raise Unavailable(f"{_PEER} ended the stream early.")
            if reply.WhichOneof("message") in kinds:
                return cast(pb.EncodeResponse, reply)
            if reply.HasField("data_needed"):
                for at in range(0, len(self._part.data), rpc.CHUNK_BYTES):
                    piece = self._part.data[at : at + rpc.CHUNK_BYTES]
                    await self._send(pb.EncodeRequest(data=pb.MediaData(data=piece)))


def _embeddings(chunk: pb.RowChunk) -> torch.Tensor:
    """With any deepstack rows beside them."""
    by_name = {tensor.name: tensor for tensor in chunk.tensors}
    names = ["embeddings", *itertools.takewhile(by_name.__contains__, (f"deepstack_{i}" for i in itertools.count()))]
    parts = [torch.frombuffer(bytearray(by_name[n].data), dtype=_DATA_TYPES[by_name[n].dtype]) for n in names]
    return parts[0].view(chunk.count, -1) if len(parts) == 1 else _side_by_side(parts, chunk.count)


def _side_by_side(parts: Sequence[torch.Tensor], rows: int) -> torch.Tensor:
    """Through numpy, since torch would start a second team of threads on the event loop's."""
    joined = np.concatenate([part.view(torch.uint8).numpy().reshape(rows, -1) for part in parts], axis=1)
    return torch.from_numpy(joined).view(parts[0].dtype)
