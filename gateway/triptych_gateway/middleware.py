"""What happens around every request: the API key, the body limit, and cancelling when the client leaves."""

import asyncio
import contextlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych_common.errors import InvalidApiKey, RequestError, TooLarge
from triptych_gateway.replies import error_response

_OPEN_PATHS = {"/health", "/ping", "/version", "/docs", "/openapi.json"}


class RequestGuard:
    """Routes find the whole body in `request.state.body`, and put what must be undone on `state.cleanup`."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], max_body_bytes: int) -> None:
        self._app, self._keys, self._max_body_bytes = app, [key.encode() for key in api_keys], max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            if self._keys and scope["path"] not in _OPEN_PATHS:
                self._check_key(request.headers)
            request.state.body = await self._read_body(request)
        except RequestError as error:
            await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            with contextlib.ExitStack() as request.state.cleanup:
                await self._serve_while_connected(scope, receive, send)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(offered.strip().encode("latin-1"), key) for key in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            raise InvalidApiKey("The API key is missing or wrong; send it as `Authorization: Bearer KEY`.")

    async def _read_body(self, request: Request) -> bytes:
        too_large = TooLarge(f"The body is over {self._max_body_bytes:,} bytes (--max-request-size).")
        if int(request.headers.get("content-length", 0)) > self._max_body_bytes:
            raise too_large
        pieces, size = [], 0
        async for piece in request.stream():
            if (size := size + len(piece)) > self._max_body_bytes:
                raise too_large
            pieces.append(piece)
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
