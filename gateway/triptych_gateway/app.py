"""Assembles the FastAPI application."""

import contextlib
import time
from collections.abc import AsyncIterator
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from triptych_common import VERSION
from triptych_common.errors import RequestError, quoted
from triptych_common.settings import GatewaySettings
from triptych_gateway import routes, speech_routes
from triptych_gateway.backends import Backends
from triptych_gateway.fetching import MediaFetcher
from triptych_gateway.llm_client import LlmClient
from triptych_gateway.middleware import RequestGuard
from triptych_gateway.replies import error_json, error_response
from triptych_gateway.schema import ChatRequest


def create_app(settings: GatewaySettings) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        llm, fetcher = LlmClient(settings.llm), MediaFetcher(settings)
        app.state.backends = Backends(llm, fetcher, settings.max_request_size, int(time.time()))
        yield
        await fetcher.close()
        await llm.close()

    app = FastAPI(title="Triptych", version=VERSION, lifespan=lifespan, redoc_url=None)
    app.include_router(routes.router)
    app.include_router(speech_routes.router)
    app.add_middleware(RequestGuard, api_keys=settings.api_key, max_body_bytes=settings.max_request_size)

    @app.exception_handler(RequestError)
    async def on_request_error(request: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_no_route(request: Request, error: HTTPException) -> Response:
        status = HTTPStatus(error.status_code)
        message = f"{status.phrase}: {request.method} {quoted(request.url.path)}."
        return JSONResponse(error_json(status, message, status.name.lower()), status, error.headers)

    @app.exception_handler(Exception)
    async def on_bug(request: Request, error: Exception) -> Response:
        return error_response(RequestError("Internal error; the gateway's log has the cause."))

    # The routes parse their own bodies, so FastAPI does not know their schema.
    schema = ChatRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    schemas = app.openapi().setdefault("components", {}).setdefault("schemas", {})
    schemas.update(schema.pop("$defs"), ChatRequest=schema)
    return app
