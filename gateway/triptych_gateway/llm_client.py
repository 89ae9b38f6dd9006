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
        return await self._on_any_replica(lambda stub: _accepted(stub.Generate(request), cleanup))

    async def transcribe(
        self, options: pb.TranscribeOptions, data: bytes, cleanup: contextlib.ExitStack
    ) -> tuple[pb.TranscriptStart, AsyncIterator[pb.TranscribeResponse]]:
        def messages() -> Iterator[pb.TranscribeRequest]:
            yield pb.TranscribeRequest(options=options)
            for start in range(0, len(data), rpc.CHUNK_BYTES):
                yield pb.TranscribeRequest(data=data[start : start + rpc.CHUNK_BYTES])

        return await self._on_any_replica(lambda stub: _accepted(stub.Transcribe(messages()), cleanup))

    async def count(self, request: pb.GenerateRequest) -> pb.CountTokensResponse:
        return await self._on_any_replica(lambda stub: _reply(stub.CountTokens(pb.CountTokensRequest(request=request))))

    async def survey(self) -> dict[str, pb.LlmServiceInfoResponse | RequestError]:
        async def ask(stub: Any) -> pb.LlmServiceInfoResponse | RequestError:
            try:
                return await _reply(stub.Info(pb.LlmServiceInfoRequest(), timeout=_INFO_TIMEOUT_S))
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
