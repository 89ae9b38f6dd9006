"""The clients and settings that all routes share."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.requests import HTTPConnection

from triptych_common.settings import GatewaySettings
from triptych_common.telemetry.metrics import Metrics
from triptych_common.telemetry.tracing import Tracer
from triptych_common.telemetry.usage_log import UsageLog
from triptych_gateway.media.fetcher import MediaFetcher
from triptych_gateway.upstream.llm_client import LlmClient


@dataclass(frozen=True)
class Backends:
    """The objects that live as long as the application. Routes get them with `backends_of`."""

    llm: LlmClient
    fetcher: MediaFetcher
    settings: GatewaySettings
    tracer: Tracer
    metrics: Metrics
    usage_log: UsageLog
    started: int  # Unix time, which /v1/models reports as `created`.


@contextlib.asynccontextmanager
async def connected(
    settings: GatewaySettings, tracer: Tracer, metrics: Metrics, usage_log: UsageLog
) -> AsyncIterator[Backends]:
    """Opens the LLM client and the media fetcher for the length of the block."""
    llm = LlmClient(settings, usage_log)
    fetcher = MediaFetcher(settings)
    metrics.gauge("llm_replicas_serving", "LLM replicas that answer.", lambda: len(llm.replicas.serving()))
    try:
        yield Backends(llm, fetcher, settings, tracer, metrics, usage_log, int(time.time()))
    finally:
        await fetcher.close()
        await llm.close()


def backends_of(request: HTTPConnection) -> Backends:
    backends: Backends = request.app.state.backends
    return backends
