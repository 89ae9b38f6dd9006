"""OpenTelemetry traces. Without an OTLP endpoint the SDK is never loaded, and spans cost next to nothing."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from triptych_common import VERSION
from triptych_common.errors import RequestError, StartupError
from triptych_common.telemetry.logs import current_request

_PROPAGATOR = TraceContextTextMapPropagator()
_FLUSH_S = 2.0


class Tracer:
    """A maker of spans, which does nothing if it wraps no OpenTelemetry tracer.

    Spans hold ids, counts and error codes, and never a request's content.
    """

    def __init__(self, tracer: trace.Tracer | None = None) -> None:
        self._tracer = tracer or trace.NoOpTracer()

    @contextlib.contextmanager
    def serving(self, name: str, headers: Iterable[Any] | None, request_id: str) -> Iterator[trace.Span]:
        """Opens the server span of one call, in the trace that `headers` name, and sets `current_request`."""
        current_request.set(request_id)
        parent = _PROPAGATOR.extract({key: value for key, value in headers or () if isinstance(value, str)})
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, {"gen_ai.request.id": request_id})
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield span
            except Exception as error:
                code = error.code if isinstance(error, RequestError) else RequestError.code
                span.set_status(trace.StatusCode.ERROR, code)
                raise

    def stage(self, name: str, start: float, end: float, attributes: Mapping[str, Any] | None = None) -> None:
        """Adds a finished child to the current span. Times are from time.perf_counter; a `start` of 0 adds none."""
        if start and end >= start and trace.get_current_span().is_recording():
            start_ns, end_ns = (time.time_ns() + int((at - time.perf_counter()) * 1e9) for at in (start, end))
            self._tracer.start_span(name, attributes=attributes, start_time=start_ns).end(end_ns)


def onward_metadata() -> tuple[tuple[str, str], ...]:
    """The gRPC metadata that makes an outgoing call part of the current trace."""
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier)
    return tuple(carrier.items())


def trace_id() -> str | None:
    """The current trace's id in hexadecimal, or None outside a trace."""
    context = trace.get_current_span().get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else None


@contextlib.asynccontextmanager
async def exporting(role: str, endpoint: str | None) -> AsyncIterator[Tracer]:
    """Yields a service's Tracer, which exports over OTLP for the length of the block.

    `endpoint` overrides OpenTelemetry's environment variables. If neither gives one, the Tracer does nothing.
    """
    if not (endpoint or _variable("ENDPOINT")):
        yield Tracer()
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = f"{os.environ.get('OTEL_SERVICE_NAME') or 'triptych'}-{role}"
    resource = Resource.create({"service.name": name, "service.version": VERSION})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    try:
        yield Tracer(provider.get_tracer("triptych", VERSION))
    finally:
        flushing = threading.Thread(target=provider.shutdown, daemon=True)  # A lost collector must not hold the exit.
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_S)


def _variable(name: str) -> str | None:
    """An OTLP exporter setting from the environment. The variable for traces overrides the general one."""
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _exporter(endpoint: str | None) -> Any:
    match _variable("PROTOCOL") or ("http/protobuf" if (endpoint or "").endswith("/v1/traces") else "grpc"):
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

            return OverGrpc(endpoint, insecure=True if (endpoint or "").startswith("grpc://") else None)
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

            return OverHttp(endpoint)
        case other:
            raise StartupError(f"the OTLP protocol {other!r} is not supported; use grpc or http/protobuf")
