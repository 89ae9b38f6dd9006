"""Errors on the wire: how a service ends a call with one, and how its caller reads it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2

from triptych_common.errors import RequestError, TooLarge, Unavailable

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Message = TypeVar("Message")

_DETAILS_KEY = "grpc-status-details-bin"
_MESSAGE_CHARS = 500  # The message travels twice in trailers, which clients cap at 8 KiB.
_GRACE_S = 3.0
_SERVER_STOPPED = "_ServerStoppedError"  # From a read or write that comes after a drain. grpc does not export it.


@contextlib.asynccontextmanager
async def reporting_errors(context: Context) -> AsyncIterator[None]:
    """Ends the call with the status of any error in the block. A bug's details go only to the log."""
    try:
        yield
    except RequestError as error:
        await _abort(context, error)
    except Exception as error:
        if context.done() or type(error).__name__ == _SERVER_STOPPED:  # The caller has just left.
            return
        logger.exception("a call failed")
        await _abort(context, RequestError("Internal error; the service's log has the cause."))


@contextlib.asynccontextmanager
async def heard_out(messages: AsyncIterator[Any], silence_s: float | None = None) -> AsyncIterator[None]:
    """On a RequestError in the block, reads and discards the rest of an upload before raising it.

    A grpc.aio client that is still writing sees any status as INTERNAL, and would lose the real error. Where a
    caller may wait for a reply without closing its side, give `silence_s`: a pause that long ends the upload.
    """
    try:
        yield
    except RequestError:
        with contextlib.suppress(TimeoutError, StopAsyncIteration):
            async with asyncio.timeout(_GRACE_S):
                while True:
                    async with asyncio.timeout(silence_s):
                        await anext(messages)
        raise


class Messages(AsyncIterator[Message]):
    """A call's incoming messages, for a reader that may be cancelled. gRPC's own iterator would end with that read."""

    def __init__(self, messages: AsyncIterator[Message]) -> None:
        self._messages = messages
        self._reading: asyncio.Future[Message | None] | None = None

    async def __anext__(self) -> Message:
        self._reading = self._reading or asyncio.ensure_future(anext(self._messages, None))
        message = await asyncio.shield(self._reading)
        if message is None:
            raise StopAsyncIteration
        self._reading = None
        return message

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()


async def _abort(context: Context, error: RequestError) -> None:
    """Ends the call with the error's gRPC code, and with its own code and `param` in a google.rpc.ErrorInfo."""
    code = grpc.StatusCode[error.grpc_code]
    message = error.message[:_MESSAGE_CHARS]
    metadata = {"param": error.param} if error.param else {}
    detail = any_pb2.Any()
    detail.Pack(error_details_pb2.ErrorInfo(reason=error.code.upper(), domain="triptych", metadata=metadata))
    status = status_pb2.Status(code=code.value[0], message=message, details=[detail])
    with contextlib.suppress(grpc.aio.InternalError):  # The caller has left while the status was on its way.
        await context.abort(code, message, ((_DETAILS_KEY, status.SerializeToString()),))


def received_error(failure: grpc.aio.AioRpcError, peer: str) -> RequestError:
    """The RequestError that a failed call stands for: the one the service sent, or one for gRPC's own failure.

    `peer` names the service in messages, as in "The encoder".
    """
    for key, value in failure.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            status = status_pb2.Status.FromString(value)
            info = error_details_pb2.ErrorInfo()
            if any(detail.Unpack(info) for detail in status.details):
                kind = RequestError.by_code.get(info.reason.lower(), RequestError)
                return kind(status.message, info.metadata.get("param"))
    if failure.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return TooLarge(f"{peer} refused a message: {failure.details()}")
    logger.debug("%s: %s: %s", peer, failure.code().name, failure.details())
    return Unavailable(f"{peer} does not answer ({failure.code().name}).")
