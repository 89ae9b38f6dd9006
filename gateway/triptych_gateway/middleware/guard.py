"""What happens around every request: the API key, the body limits, and cancelling when the client leaves."""

import asyncio
import contextlib
import logging

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych_common.byte_budget import ByteBudget
from triptych_common.errors import RequestError, Stalled, TooLarge
from triptych_common.rpc.security import check_key
from triptych_common.settings import GatewaySettings
from triptych_gateway.middleware import json_bounds
from triptych_gateway.openai.reports import error_response

logger = logging.getLogger(__name__)

_OPEN_PATHS = {"/", "/metrics", "/health", "/ping", "/version", "/docs", "/openapi.json"}
_FORM_PATHS = "/v1/audio/"


class RequestGuard:
    """Routes find the whole body in `request.state.body`, and put what must be undone on `state.cleanup`."""

    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._app, self._keys, self._timeout_s = app, settings.api_key, settings.client_timeout
        self._max_body_bytes, self._budget = settings.max_request_size, ByteBudget(settings.max_queued_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        with self._budget.claim() as request.state.hold_bytes, contextlib.ExitStack() as request.state.cleanup:
            try:
                if self._keys and scope["path"] not in _OPEN_PATHS:
                    check_key(request.headers.get("authorization", ""), self._keys)
                request.state.body = await self._read_body(request)
                if len(request.state.body) > json_bounds.SMALL_BYTES and not scope["path"].startswith(_FORM_PATHS):
                    await asyncio.to_thread(json_bounds.check_structure, request.state.body)
                await self._serve_while_connected(scope, receive, send)
            except RequestError as error:
                await error_response(error)(scope, receive, send)
            except ClientDisconnect:
                pass
            except Exception:
                logger.exception("a request failed")
                await error_response(RequestError("Internal error; the gateway's log has the cause."))(
                    scope, receive, send
                )

    async def _read_body(self, request: Request) -> bytes:
        too_large = TooLarge(f"The body is over {self._max_body_bytes:,} bytes (--max-request-size).")
        if int(request.headers.get("content-length", 0)) > self._max_body_bytes:
            raise too_large
        pieces, size = [], 0
        try:
            async with asyncio.timeout(self._timeout_s) as deadline:
                async for piece in request.stream():
                    if (size := size + len(piece)) > self._max_body_bytes:
                        raise too_large
                    request.state.hold_bytes(len(piece))
                    pieces.append(piece)
                    deadline.reschedule(asyncio.get_running_loop().time() + self._timeout_s)
        except TimeoutError:
            raise Stalled(f"No more of the body came for {self._timeout_s:g} s (--client-timeout).") from None
        return b"".join(pieces)

    async def _serve_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def nothing_more() -> Message:
            return await asyncio.get_running_loop().create_future()

        serving = asyncio.ensure_future(self._app(scope, nothing_more, send))
        left = asyncio.ensure_future(receive())  # After the body, only the disconnect can come.
        try:
            await asyncio.wait([serving, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            serving.cancel()
            left.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
