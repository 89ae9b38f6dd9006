"""What every request leaves behind: its id in the headers, a span, and the gateway's own metrics."""

import re
import time
import uuid

import prometheus_client as prometheus
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych_common.telemetry.metrics import SECONDS, Metrics
from triptych_common.telemetry.tracing import Tracer

_USABLE_ID = re.compile(r"[!-~]{1,128}")
_CLIENT_LEFT = 499


class Observer:
    """Routes find the id in `request.state.id`. It is the caller's X-Request-Id, if that is plain and short."""

    def __init__(self, app: ASGIApp, tracer: Tracer, metrics: Metrics) -> None:
        self._app, self._tracer = app, tracer
        self._open_requests = 0
        metrics.gauge("http_requests_open", "POST requests under way.", lambda: self._open_requests)
        self._requests = prometheus.Counter(
            "http_requests", "REST requests, when they end.", ["route", "status"], registry=metrics.registry
        )
        self._durations = prometheus.Histogram(
            "http_request_duration_seconds", "Their time.", ["route"], registry=metrics.registry, buckets=SECONDS
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, started, status = Headers(scope=scope), time.perf_counter(), _CLIENT_LEFT
        offered = headers.get("x-request-id", "")
        request_id = scope["state"]["id"] = offered if _USABLE_ID.fullmatch(offered) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, MutableHeaders(scope=message)["X-Request-Id"] = message["status"], request_id
            await send(message)

        is_work = scope["method"] == "POST"  # Probes and scrapes would drown the rest.
        with (self._tracer if is_work else Tracer()).serving("POST", headers.items(), request_id) as span:
            self._open_requests += is_work
            try:
                await self._app(scope, receive, send_with_id)
            finally:
                self._open_requests -= is_work
                route = getattr(scope.get("route"), "path", "other")  # Never the caller's own text.
                span.update_name(f"POST {route}")
                span.set_attributes({"http.route": route, "http.response.status_code": status})
                self._requests.labels(route, status).inc()
                self._durations.labels(route).observe(time.perf_counter() - started)
