"""What the routes work with."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fastapi import Request

from triptych_common.settings import GatewaySettings
from triptych_common.telemetry.metrics import Metrics
from triptych_common.telemetry.tracing import Tracer
from triptych_gateway.media.fetcher import MediaFetcher
from triptych_gateway.upstream.llm_client import LlmClient


@dataclass(frozen=True)
class Backends:
    llm: LlmClient
    fetcher: MediaFetcher
    settings: GatewaySettings
    tracer: Tracer
    metrics: Metrics
    started: int


@contextlib.asynccontextmanager
async def connected(settings: GatewaySettings, tracer: Tracer, metrics: Metrics) -> AsyncIterator[Backends]:
    llm, fetcher = LlmClient(settings), MediaFetcher(settings)
    metrics.gauge("llm_replicas_serving", "LLM replicas that answer.", lambda: len(llm.replicas.serving()))
    try:
        yield Backends(llm, fetcher, settings, tracer, metrics, int(time.time()))
    finally:
        await fetcher.close()
        await llm.close()


def backends_of(request: Request) -> Backends:
    backends: Backends = request.app.state.backends
    return backends


def take_body(request: Request) -> bytes:
    """So that its memory is freed once it is parsed."""
    body, request.state.body = request.state.body, b""
    return body
