"""gRPC plumbing: servers with health and reflection, channels, and errors on the wire."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from triptych_common.errors import RequestError, StartupError, TooLarge, Unavailable
from triptych_common.network import host_port

logger = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
"""Media and rows travel in pieces of about this size, well under gRPC's default message limit."""

Context = grpc.aio.ServicerContext[Any, Any]

_DETAILS_KEY = "grpc-status-details-bin"
_MESSAGE_CHARS = 500  # The message travels twice in trailers, which clients cap at 8 KiB.
_GRACE_S = 3.0


@contextlib.asynccontextmanager
async def listening(
    host: str,
    port: int,
    service_name: str,
    register: Callable[[Any, Any], None],
    servicer: object,
    max_message_bytes: int = 4 << 20,
) -> AsyncIterator[int]:
    """Serves for the length of the block, and gives the port, which `port` 0 leaves to the system."""
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # Or a second server would silently share a taken port.
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ]
    )
    register(servicer, server)
    checker = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection([service_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        bound = server.add_insecure_port(host_port(host, port))
    except RuntimeError:
        raise StartupError(f"cannot listen on {host_port(host, port)}; choose another --port") from None
    await server.start()
    await checker.set(service_name, health_pb2.HealthCheckResponse.SERVING)
    try:
        yield bound
    finally:
        await checker.enter_graceful_shutdown()
        await server.stop(_GRACE_S)


async def until_stopped() -> None:
    """Returns on SIGINT or SIGTERM."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    await stopped.wait()


def open_channel(address: str) -> grpc.aio.Channel:
    """A channel that reconnects quickly and notices a frozen peer within half a minute."""
    return grpc.aio.insecure_channel(
        address,
        options=[
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1_000),
            ("grpc.keepalive_time_ms", 10_000),
            ("grpc.keepalive_timeout_ms", 20_000),
            ("grpc.http2.ping_timeout_ms", 20_000),
            ("grpc.http2.max_pings_without_data", 0),
        ],
    )


def is_serving(address: str, timeout_s: float = 2.0) -> bool:
    """Asks a server's standard health service. Blocks."""
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=timeout_s)
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


@contextlib.asynccontextmanager
async def reporting_errors(context: Context) -> AsyncIterator[None]:
    """Ends the call with the status of any error in the block. A bug's details go only to the log."""
    try:
        yield
    except RequestError as error:
        await _abort(context, error)
    except Exception:
        if context.done():  # A write to a caller that has just left.
            return
        logger.exception("a call failed")
        await _abort(context, RequestError("Internal error; the service's log has the cause."))


@contextlib.asynccontextmanager
async def heard_out(messages: AsyncIterator[Any]) -> AsyncIterator[None]:
    """Discards the rest of an upload before a refusal. To a grpc.aio caller in mid-write, any status is INTERNAL."""
    try:
        yield
    except RequestError:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_S):
                async for _ in messages:
                    pass
        raise


async def _abort(context: Context, error: RequestError) -> None:
    code, message = grpc.StatusCode[error.grpc_code], error.message[:_MESSAGE_CHARS]
    detail, metadata = any_pb2.Any(), {"param": error.param} if error.param else {}
    detail.Pack(error_details_pb2.ErrorInfo(reason=error.code.upper(), domain="triptych", metadata=metadata))
    status = status_pb2.Status(code=code.value[0], message=message, details=[detail])
    await context.abort(code, message, ((_DETAILS_KEY, status.SerializeToString()),))


def received_error(failure: grpc.aio.AioRpcError, peer: str) -> RequestError:
    """The error that a service reported, or one for what gRPC itself did. `peer` is like "The encoder"."""
    for key, value in failure.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            status, info = status_pb2.Status.FromString(value), error_details_pb2.ErrorInfo()
            if any(detail.Unpack(info) for detail in status.details):
                kind = RequestError.by_code.get(info.reason.lower(), RequestError)
                return kind(status.message, info.metadata.get("param"))
    if failure.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return TooLarge(f"{peer} refused a message: {failure.details()}")
    logger.debug("%s: %s: %s", peer, failure.code().name, failure.details())
    return Unavailable(f"{peer} does not answer ({failure.code().name}).")
