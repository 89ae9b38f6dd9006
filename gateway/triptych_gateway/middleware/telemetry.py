"""The middleware that identifies, traces and counts requests."""

import re
import time
import uuid

import prometheus_client as prometheus
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych_common.telemetry.metrics import SECONDS, Metrics
from triptych_common.telemetry.tracing import Tracer

_USABLE_ID = re.compile(r"[!-~]{1,128}")
_RESPONSE_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_SWITCHING_PROTOCOLS = 101
_CLIENT_LEFT = 499


class RequestTelemetry:
    """ASGI middleware that gives each request an id and a span, and records the gateway's HTTP metrics.

    The id is the caller's X-Request-Id if that is short printable ASCII, and otherwise random. Routes find it in
    `request.state.id`, and the response carries it in the same header. Only POST requests and WebSockets
    are traced.
    """

    def __init__(self, app: ASGIApp, tracer: Tracer, metrics: Metrics) -> None:
        self._app = app
        self._tracer = tracer
        self._open_requests = 0
        metrics.gauge("http_requests_open", "POST requests under way.", lambda: self._open_requests)
        self._open_sessions = 0
        metrics.gauge("realtime_sessions_open", "WebSockets that are open.", lambda: self._open_sessions)
        self._requests = prometheus.Counter(
            "http_requests", "REST requests, when they end.", ["route", "status"], registry=metrics.registry
        )
        self._durations = prometheus.Histogram(
            "http_request_duration_seconds",
            "Duration of REST requests.",
            ["route"],
            registry=metrics.registry,
            buckets=SECONDS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        status = _CLIENT_LEFT  # Until a response starts.
        headers = Headers(scope=scope)
        offered = headers.get("x-request-id", "")
        request_id = scope["state"]["id"] = offered if _USABLE_ID.fullmatch(offered) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] in _RESPONSE_STARTS:
                status = message.get("status", _SWITCHING_PROTOCOLS)
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            await send(message)

        method = scope.get("method", "GET")
        is_post, is_session = method == "POST", scope["type"] == "websocket"
        tracer = self._tracer if is_post or is_session else Tracer()  # Probes and scrapes would drown the rest.
        with tracer.serving(method, headers.items(), request_id) as span:
            self._open_requests += is_post
            self._open_sessions += is_session
            try:
                await self._app(scope, receive, send_with_id)
            finally:
                self._open_requests -= is_post
                self._open_sessions -= is_session
                route = getattr(scope.get("route"), "path", "other")  # Never the caller's own text.
                span.update_name(f"{method} {route}")
                span.set_attributes({"http.route": route, "http.response.status_code": status})
                self._requests.labels(route, status).inc()
                self._durations.labels(route).observe(time.perf_counter() - started)
