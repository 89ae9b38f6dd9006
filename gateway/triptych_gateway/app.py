"""The FastAPI application: its routes, middleware and error handlers."""

import contextlib
from collections.abc import AsyncIterator
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from triptych_common import VERSION
from triptych_common.errors import InvalidRequest, RequestError, quoted
from triptych_common.rpc.keys import KeyRing
from triptych_common.settings import GatewaySettings
from triptych_common.telemetry import streams
from triptych_common.telemetry.metrics import Metrics
from triptych_common.telemetry.tracing import Tracer
from triptych_common.telemetry.usage_log import UsageLog
from triptych_gateway import playground
from triptych_gateway.middleware.guard import RequestGuard
from triptych_gateway.middleware.origins import OriginGuard
from triptych_gateway.middleware.refusals import RefusalRecorder
from triptych_gateway.middleware.root_path import RootPathRemover
from triptych_gateway.middleware.telemetry import RequestTelemetry
from triptych_gateway.openai.errors import error_json, error_response
from triptych_gateway.paths import KnownPaths
from triptych_gateway.routes import audio, capacity, generation, models, realtime, reference, status, tokens
from triptych_gateway.routes.backends import backends_of, connected

_ROUTERS = [
    each.router for each in (playground, generation, tokens, audio, models, capacity, status, reference, realtime)
]
_KNOWN_PATHS = KnownPaths(route for router in _ROUTERS for route in router.routes)


def create_app(settings: GatewaySettings, tracer: Tracer) -> FastAPI:
    """Builds the application. Its clients exist only within its lifespan, as `app.state.backends`."""
    keys = KeyRing(settings)
    metrics = Metrics()
    usage_log = UsageLog(streams.usage_writer, metrics)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with keys.following_file():
            async with connected(settings, tracer, metrics, usage_log) as app.state.backends:
                yield

    app = FastAPI(
        title="Triptych",
        summary="OpenAI's and vLLM's REST APIs. To try a route, open it and press Execute.",
        version=VERSION,
        lifespan=lifespan,
        openapi_url=None,  # routes/reference.py serves the document.
        redirect_slashes=False,
    )
    for router in _ROUTERS:
        if not (settings.disable_fastapi_docs and router is reference.router):
            app.include_router(router)
    app.add_middleware(RequestGuard, settings, keys)
    if settings.allowed_origins:  # Outside the guard, since a preflight has no key and a refusal must be readable.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=(
                "X-Request-Id",
                "Retry-After",
                "X-Usage-Input-Tokens",
                "X-Usage-Output-Tokens",
                "X-Transcript-Truncated",
            ),
        )
    app.add_middleware(OriginGuard, settings.allowed_origins)
    app.add_middleware(RefusalRecorder, usage_log)
    app.add_middleware(RequestTelemetry, tracer, metrics)
    if settings.root_path:
        app.add_middleware(RootPathRemover, settings.root_path, _KNOWN_PATHS)

    _add_error_handlers(app)
    return app


def _add_error_handlers(app: FastAPI) -> None:
    """Gives every error OpenAI's format, FastAPI's own included."""

    @app.exception_handler(RequestError)
    async def on_request_error(request: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_no_route(request: Request, error: HTTPException) -> Response:
        if redirect := _without_final_slashes(request):
            return redirect
        code = HTTPStatus(error.status_code)
        message = f"{code.phrase}: {request.method} {quoted(request.url.path)}."
        return JSONResponse(error_json(code, message, code.name.lower()), code, error.headers)

    @app.exception_handler(RequestValidationError)
    async def on_bad_query(request: Request, invalid: RequestValidationError) -> Response:
        first = invalid.errors()[0]
        param = first["loc"][-1]
        return error_response(InvalidRequest(f"{param}: {first['msg']}.", param))


def _without_final_slashes(request: Request) -> Response | None:
    """A redirect, if only slashes at its end keep the path from being a route.

    The location is relative, since a proxy may have changed the scheme, the host and the start of the path.
    """
    path = request.scope["path"]
    route = path.rstrip("/")
    if path in _KNOWN_PATHS or route not in _KNOWN_PATHS:
        return None
    if path == f"{route}/":
        location = "../" + route.rpartition("/")[2]
    else:  # Clients disagree on what `..` means after an empty segment.
        location = backends_of(request).settings.root_path + route
    return RedirectResponse(f"{location}?{request.url.query}" if request.url.query else location)
