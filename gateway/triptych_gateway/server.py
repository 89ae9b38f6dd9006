"""The gateway's HTTP server: starts uvicorn, and drains it on the way out."""

import asyncio
import contextlib
import functools
import logging
import math
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from triptych_common.errors import StartupError
from triptych_common.network import bind, host_port
from triptych_common.rpc import security
from triptych_common.settings import GatewaySettings
from triptych_common.telemetry import tracing
from triptych_gateway.app import create_app
from triptych_gateway.connection import BoundedConnection
from triptych_gateway.openai.realtime.client_events import MAX_EVENT_BYTES
from triptych_gateway.websocket import WebSocketConnection

logger = logging.getLogger(__name__)

_ERROR_FLUSH_S = 2  # After the drain, for error events to go out.


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signals to the caller of `running`."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def running(settings: GatewaySettings) -> AsyncIterator[int]:
    """Serves for the length of the block, and yields the bound port. Leaving the block drains open requests."""
    _check_files(settings)
    async with contextlib.AsyncExitStack() as stack:
        tracer = await stack.enter_async_context(tracing.exporting("gateway", settings.otlp_traces_endpoint))
        app = create_app(settings, tracer)
        app.state.draining = False
        await stack.enter_async_context(app.router.lifespan_context(app))
        metrics = app.state.backends.metrics
        stack.enter_context(metrics.served(settings.host, settings.metrics_port, settings.metrics_prefix))
        config = uvicorn.Config(
            app,
            http=functools.partial(BoundedConnection, settings=settings),  # type: ignore[arg-type]
            log_config=None,  # uvicorn's own would write the access log to standard output, among the usage lines.
            log_level=settings.uvicorn_log_level,
            lifespan="off",  # Entered above, so that its errors reach whoever started the gateway.
            ws=WebSocketConnection,
            ws_max_size=min(MAX_EVENT_BYTES, settings.max_request_size),
            ws_ping_timeout=None,  # A pong may wait behind audio. A client that is gone fails to acknowledge the ping.
            ws_per_message_deflate=False,  # It would spend the event loop's time to save a quarter of base64.
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            timeout_keep_alive=75,  # Longer than clients and proxies keep theirs, so that they close first.
            timeout_lame_duck=settings.drain_delay,
            timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + _ERROR_FLUSH_S,
        )
        listener = stack.enter_context(bind(settings.host, settings.port))
        server = _Server(config)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that stops reading, at no cost to others.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(settings.client_timeout * 1000))
        port = listener.getsockname()[1]
        serving = asyncio.create_task(server.serve([listener]))
        stack.push_async_callback(_drain, app, server, serving, settings.drain_delay + settings.drain_timeout)
        logger.info("serving the REST API on %s://%s", settings.scheme, host_port(settings.host, port))
        yield port


def _check_files(settings: GatewaySettings) -> None:
    """Raises StartupError for a bad media folder, certificate or combination of TLS flags."""
    if (folder := settings.allowed_local_media_path) and not Path(folder).is_dir():
        raise StartupError(f"--allowed-local-media-path {folder} is not a folder")
    if settings.ssl_certfile:
        security.check_certificate(settings.ssl_certfile, settings.ssl_keyfile, "--ssl-certfile and --ssl-keyfile")
    elif settings.ssl_keyfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile")
    if (settings.grpc_tls_cert or settings.grpc_tls_key) and not settings.grpc_tls_ca:
        raise StartupError("the gateway calls with TLS only if it has --grpc-tls-ca; for HTTPS, use --ssl-certfile")


async def _drain(app: FastAPI, server: uvicorn.Server, serving: asyncio.Task[None], timeout_s: float) -> None:
    """Fails /health and waits for open requests. Those still open after `timeout_s` end with an error."""
    app.state.draining = True
    server.should_exit = True
    await asyncio.wait([serving], timeout=timeout_s)
    await app.state.backends.llm.close()
    await serving
