"""One TranscribeLive call."""

import asyncio
import contextlib
from typing import cast

import grpc

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_gateway.upstream.accounts import Try


class LiveCall:
    """A session's call to one replica, which counts in that replica's load. Closing `cleanup` cancels it."""

    def __init__(self, started: Try, cleanup: contextlib.ExitStack) -> None:
        self.replica, self._call, self.meter = started
        cleanup.enter_context(self.replica.busy())
        cleanup.callback(self._call.cancel)

    async def read(self) -> pb.TranscribeLiveResponse | None:
        """The next event, or None after the last. Failures are RequestErrors."""
        response = await self.replica.reply(self._call.read())
        if response is grpc.aio.EOF:
            return None
        if response.HasField("ended"):  # The status says the same, but is lost if it comes during a write.
            raise error_of(response.ended)
        return cast(pb.TranscribeLiveResponse, response)

    def sending(self) -> contextlib.suppress:
        """The block for writes, which ends quietly if the call has ended. Only `read` says why it did."""
        return contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError)

    async def write(self, request: pb.TranscribeLiveRequest) -> None:
        """Waits while the replica is behind. Options are marked with this try."""
        if request.HasField("options"):
            attempt = pb.Attempt(id=self.meter.attempt.usage_id, number=self.meter.attempt.number)
            request.options.transcription.attempt.CopyFrom(attempt)
        await self._call.write(request)

    async def finish(self) -> None:
        """Closes the sending side."""
        await self._call.done_writing()

    def try_of_item(self, usage_id: str, user: str) -> Try:
        return Try(self.replica, self._call, self.meter.of_item(usage_id, user))


def error_of(error: pb.LiveError) -> RequestError:
    return RequestError.by_code.get(error.code, RequestError)(error.message, error.param or None)
