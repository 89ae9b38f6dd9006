"""The middleware that does for WebSockets what CORS does for requests."""

from collections.abc import Collection
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from triptych_common.errors import quoted
from triptych_gateway.openai.errors import error_json


class OriginGuard:
    """ASGI middleware that refuses a WebSocket to a page, unless that is the gateway's own or its site is allowed.

    A browser lets any page open one and read from it, and only says in `Origin` whose page it is.
    """

    def __init__(self, app: ASGIApp, allowed_origins: Collection[str]) -> None:
        self._app = app
        self._allowed = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket" or self._allows(headers := Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        message = f"Pages of {quoted(headers['origin'])} may not call this server (--allowed-origins)."
        refusal = JSONResponse(error_json(HTTPStatus.FORBIDDEN, message, "forbidden"), HTTPStatus.FORBIDDEN)
        await refusal(scope, receive, send)

    def _allows(self, headers: Headers) -> bool:
        """A proxy may have changed the scheme, and moved the host to X-Forwarded-Host, which no page can set."""
        if (origin := headers.get("origin")) is None or "*" in self._allowed or origin in self._allowed:
            return True
        return origin.partition("://")[2] in (headers.get("host"), headers.get("x-forwarded-host"))
