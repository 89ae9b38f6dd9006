"""Serves the gateway with uvicorn."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn

from triptych_common import tracing
from triptych_common.errors import StartupError
from triptych_common.network import bind, host_port
from triptych_common.settings import GatewaySettings
from triptych_gateway.app import create_app

logger = logging.getLogger(__name__)

_GRACE_S = 3


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Whoever entered `running` decides when it ends.


@contextlib.asynccontextmanager
async def running(settings: GatewaySettings) -> AsyncIterator[int]:
    """Serves for the length of the block, and gives the port."""
    if (folder := settings.allowed_local_media_path) and not Path(folder).is_dir():
        raise StartupError(f"--allowed-local-media-path {folder} is not a folder")
    async with tracing.exporting("gateway", settings.otlp_traces_endpoint) as tracer:
        config = uvicorn.Config(
            create_app(settings, tracer),
            log_level=settings.uvicorn_log_level,
            lifespan="on",
            ws="none",
            timeout_keep_alive=75,  # Longer than clients and proxies keep theirs, so that they close first.
            timeout_graceful_shutdown=_GRACE_S,
        )
        server = _Server(config)
        with bind(settings.host, settings.port) as listener:
            port = listener.getsockname()[1]
            serving = asyncio.create_task(server.serve([listener]))
            try:
                logger.info("serving the REST API on http://%s", host_port(settings.host, port))
                yield port
            finally:
                server.should_exit = True
                await serving
