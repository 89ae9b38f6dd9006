"""The calling side of EncoderService."""

import asyncio
import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import grpc
import numpy as np
import torch

from triptych.v1 import encoder_pb2 as pb
from triptych.v1 import encoder_pb2_grpc
from triptych_common.errors import ModelMismatch, RequestError, Unavailable
from triptych_common.media import Description, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import MediaProcessor
from triptych_common.rpc import channels, wire
from triptych_common.rpc.replica import Replica, Service
from triptych_common.rpc.replicas import RETRIABLE, Replicas, Route
from triptych_common.settings import LlmSettings
from triptych_common.telemetry.tracing import onward_metadata
from triptych_llm.request import MediaPart

Result = TypeVar("Result")
Info = pb.EncoderServiceInfoResponse

_PEER = "The encoder service"
_NAME = pb.DESCRIPTOR.services_by_name["EncoderService"].full_name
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
    def __init__(self, settings: LlmSettings, checkpoint: Checkpoint, processor: MediaProcessor | None) -> None:
        self.seconds_per_token = 0.0  # In the tower: a moving average, or zero until one has been encoded.
        self._fingerprint, self._processor = checkpoint.fingerprint, processor
        stub, check = encoder_pb2_grpc.EncoderServiceStub, functools.partial(_check_model, checkpoint)
        service = Service(_NAME, _PEER, stub, pb.EncoderServiceInfoRequest(), check)
        self.replicas = Replicas(settings.encoder if processor else (), service, settings)

    def stream(self, part: MediaPart, sha256: bytes, request_id: str) -> "MediaStream":
        opening = pb.OpenMedia(
            modality=wire.MODALITIES[part.modality],
            sha256=sha256,
            size_bytes=len(part.data),
            model_fingerprint=self._fingerprint,
            request_id=request_id,
        )
        return MediaStream(self.replicas, opening, part)

    async def problems(self) -> dict[str, str]:
        """By address. Empty for an encoder that serves."""
        await self.replicas.settled()
        known = {each.address: each.problem.message if each.problem else "" for each in self.replicas.all}
        return known | self.replicas.unresolved

    async def gpu_bytes(self, wait_s: float) -> Counter[str]:
        """What the encoders hold on each card. It waits for those that are still loading."""
        replicas, taken = self.replicas, Counter[str]()
        await replicas.until(lambda: not replicas.unresolved and all(each.info for each in replicas.all), wait_s)
        for info in (each.info for each in replicas.all if each.info):
            taken[info.gpu_uuid] += info.gpu_memory_bytes
        return taken

    async def metrics(self, timeout_s: float) -> dict[str, str]:
        """Of each encoder that answers."""
        await self.replicas.settled()
        request = pb.EncoderServiceMetricsRequest()
        replies = (await self.replicas.ask_each(self.replicas.all, "Metrics", request, timeout_s)).items()
        return {replica.address: reply.text for replica, reply in replies if not isinstance(reply, RequestError)}

    def record_speed(self, size: Size, rows: int, cost: RangeCost) -> None:
        if self._processor and cost.encode_s and rows == self._processor.num_embeddings(size):
            measured = cost.encode_s / self._processor.num_tokens(size)
            self.seconds_per_token += (measured - self.seconds_per_token) / (8 if self.seconds_per_token else 1)

    async def close(self) -> None:
        await self.replicas.close()


def _check_model(checkpoint: Checkpoint, info: Info) -> None:
    if (theirs := info.model.fingerprint) != checkpoint.fingerprint:
        raise ModelMismatch(
            f"{_PEER} holds another checkpoint ({info.model.name}, fingerprint {theirs[:8]}) than the LLM service "
            f"({checkpoint.name}, {checkpoint.fingerprint[:8]}). Give both the same model and --revision."
        )


class MediaStream:
    """One item's Encode call. It opens when needed, and again on another encoder if it breaks.

    An item prefers the same encoder each time, whose cache may hold it.
    """

    _replica: Replica[Info]  # While there is a call.

    def __init__(self, replicas: Replicas[Info], opening: pb.OpenMedia, part: MediaPart) -> None:
        self._replicas, self._opening, self._part = replicas, opening, part
        self._call: Any = None
        self._trace = onward_metadata()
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
            route = Route(self._replicas, lambda: self._replicas.all, lambda: self._opening.sha256)
            while True:
                if fresh := self._call is None:
                    self._replica = await route.next()
                try:
                    with self._replica.busy():
                        if fresh:
                            await self._open()
                        return await exchange()
                except RETRIABLE as error:
                    self.close()
                    if fresh:  # An older call may have broken while idle, and its encoder be back.
                        route.failed(self._replica, error)
                except RequestError as error:
                    raise error.at(self._part.param) from None

    async def _open(self) -> None:
        self._call = self._replica.call("Encode", trace=self._trace)
        await self._send(pb.EncodeRequest(open=self._opening))
        told = (await self._receive("description")).description
        self._description = Description(wire.read_size(told.size), told.loudness)

    async def _send(self, request: pb.EncodeRequest) -> None:
        with contextlib.suppress(RequestError, asyncio.InvalidStateError):  # The next read tells why.
            await self._replica.reply(self._call.write(request))

    async def _receive(self, *kinds: str) -> pb.EncodeResponse:
        """The next message of one of these kinds. On the way, it sends the file if asked."""
        while True:
            reply: Any = await self._replica.reply(self._call.read())
            if reply is grpc.aio.EOF:
                raise Unavailable(f"{_PEER} ended the stream early.")
            if reply.WhichOneof("message") in kinds:
                return cast(pb.EncodeResponse, reply)
            if reply.HasField("data_needed"):
                for at in range(0, len(self._part.data), channels.CHUNK_BYTES):
                    piece = self._part.data[at : at + channels.CHUNK_BYTES]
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
