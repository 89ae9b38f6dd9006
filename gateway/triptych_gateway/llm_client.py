"""The calling side of LlmService."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import grpc

from triptych.v1 import llm_pb2 as pb
from triptych.v1 import llm_pb2_grpc
from triptych_common import rpc
from triptych_common.errors import RequestError, Unavailable
from triptych_common.tracing import onward_metadata

Result = TypeVar("Result")

_PEER = "The LLM service"
_INFO_TIMEOUT_S = 5.0


class LlmClient:
    """Replicas take turns. One that is unavailable before it has accepted a request is passed over."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._channels = {address: rpc.open_channel(address) for address in addresses}
        self._stubs: dict[str, Any] = {
            address: llm_pb2_grpc.LlmServiceStub(channel) for address, channel in self._channels.items()
        }
        self._turns = deque(self._stubs.values())

    async def close(self) -> None:
        await asyncio.gather(*(channel.close(None) for channel in self._channels.values()))

    async def generate(
        self, request: pb.GenerateRequest, cleanup: contextlib.ExitStack
    ) -> tuple[pb.Accepted, AsyncIterator[pb.GenerateResponse]]:
        """Returns once the request is accepted. Closing `cleanup` cancels the call."""
        return await self._on_any_replica(
            lambda stub: _accepted(stub.Generate(request, metadata=onward_metadata()), cleanup)
        )

    async def transcribe(
        self, options: pb.TranscribeOptions, data: bytes, cleanup: contextlib.ExitStack
    ) -> tuple[pb.TranscriptStart, AsyncIterator[pb.TranscribeResponse]]:
        def messages() -> Iterator[pb.TranscribeRequest]:
            yield pb.TranscribeRequest(options=options)
            for start in range(0, len(data), rpc.CHUNK_BYTES):
                yield pb.TranscribeRequest(data=data[start : start + rpc.CHUNK_BYTES])

        return await self._on_any_replica(
            lambda stub: _accepted(stub.Transcribe(messages(), metadata=onward_metadata()), cleanup)
        )

    async def ask(self, method: str, request: Any) -> Any:
        return await self._on_any_replica(
            lambda stub: _reply(getattr(stub, method)(request, metadata=onward_metadata()))
        )

    async def survey(self) -> dict[str, pb.LlmServiceInfoResponse | RequestError]:
        return await self._ask_all("Info", pb.LlmServiceInfoRequest(), _INFO_TIMEOUT_S)

    async def capacities(self, request: pb.CapacityRequest) -> list[pb.CapacityResponse]:
        """Of the replicas that answer."""
        replies = list((await self._ask_all("Capacity", request, None)).values())
        if not (answers := [reply for reply in replies if not isinstance(reply, RequestError)]):
            raise min(replies, key=lambda error: error.http_status)
        return answers

    async def metrics(self) -> dict[str, str]:
        """By address, of the LLM services and encoders that answer."""
        texts: dict[str, str] = {}
        for address, reply in (await self._ask_all("Metrics", pb.LlmServiceMetricsRequest(), _INFO_TIMEOUT_S)).items():
            if not isinstance(reply, RequestError):
                texts |= {address: reply.text, **reply.encoders}
        return texts

    async def _ask_all(self, method: str, request: Any, timeout_s: float | None) -> dict[str, Any]:
        async def ask(stub: Any) -> Any:
            try:
                return await _reply(getattr(stub, method)(request, timeout=timeout_s))
            except RequestError as error:
                return error

        return dict(zip(self._stubs, await asyncio.gather(*map(ask, self._stubs.values())), strict=True))

    async def _on_any_replica(self, attempt: Callable[[Any], Awaitable[Result]]) -> Result:
        self._turns.rotate()
        *others, last = self._turns
        for stub in others:
            with contextlib.suppress(Unavailable):
                return await attempt(stub)
        return await attempt(last)


async def _reply(call: Awaitable[Result]) -> Result:
    try:
        return await call
    except grpc.aio.AioRpcError as failure:
        raise rpc.received_error(failure, _PEER) from None


async def _accepted(call: Any, cleanup: contextlib.ExitStack) -> tuple[Any, AsyncIterator[Any]]:
    cleanup.callback(call.cancel)
    events = _until_finished(call)
    return (await anext(events)).accepted, events


async def _until_finished(call: Any) -> AsyncIterator[Any]:
    while (event := await _reply(call.read())) is not grpc.aio.EOF:
        yield event
        if event.HasField("finished"):
            return
    raise Unavailable(f"{_PEER} ended the answer early.")
