"""The middleware that admits a request and bounds what it can hold."""

import asyncio
import contextlib
import io
import logging

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from triptych_common.byte_budget import ByteBudget
from triptych_common.errors import RequestError, Stalled, TooLarge
from triptych_common.rpc.keys import KeyRing
from triptych_common.rpc.tenants import Caller, current_caller
from triptych_common.settings import GatewaySettings
from triptych_gateway.middleware.json_bounds import JsonBounds
from triptych_gateway.openai.errors import error_response
from triptych_gateway.paths import OPEN_PATHS

logger = logging.getLogger(__name__)

_FORM_PATHS = "/v1/audio/"
_KEY_SUBPROTOCOL = "openai-insecure-api-key."  # A browser cannot set a WebSocket's headers.


class RequestGuard:
    """ASGI middleware that checks the API key, reads the body within its limits, and cancels on a disconnect.

    It gives the route three things on `request.state`: `body`, the whole body; `hold_bytes`, which charges more bytes
    to --max-queued-bytes; and `cleanup`, an ExitStack that is closed when the request ends. It sets
    `current_caller`, from the key alone.

    The body of a request that needs no key is dropped as it arrives, so a caller without one can hold nothing.

    A WebSocket has no `body`. It has `has_key`, a function that says whether its key is still its tenant's.
    """

    def __init__(self, app: ASGIApp, settings: GatewaySettings, keys: KeyRing) -> None:
        self._app = app
        self._keys = keys
        self._timeout_s = settings.client_timeout
        self._max_body_bytes = settings.max_request_size
        self._budget = ByteBudget(settings.max_queued_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        current_caller.set(Caller())  # A task may inherit the context of its connection's last request.
        if scope["type"] == "websocket":
            await self._admit_websocket(scope, receive, send)
            return
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        with self._budget.claim() as request.state.hold_bytes, contextlib.ExitStack() as request.state.cleanup:
            try:
                is_open = scope["path"] in OPEN_PATHS
                if not (is_open or self._keys.is_empty):
                    current_caller.set(self._keys.client(request.headers.get("authorization", "")))
                request.state.body = b"" if is_open else await self._read_body(request)
                await self._serve_while_connected(scope, receive, send)
            except RequestError as error:
                await error_response(error)(scope, receive, send)
            except ClientDisconnect:
                pass
            except Exception:
                logger.exception("a request failed")
                response = error_response(RequestError("Internal error; the gateway's log has the cause."))
                await response(scope, receive, send)

    async def _admit_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        websocket = WebSocket(scope, receive, send)
        try:
            caller = Caller() if self._keys.is_empty else self._keys.client(_authorization(websocket))
        except RequestError as error:
            await websocket.send_denial_response(error_response(error))
            return
        current_caller.set(caller)
        websocket.state.has_key = lambda: (self._keys.tenant_of(caller.key_digest) or "") == caller.tenant
        with self._budget.claim() as websocket.state.hold_bytes, contextlib.ExitStack() as websocket.state.cleanup:
            await self._app(scope, receive, send)

    async def _read_body(self, request: Request) -> bytes:
        """Reads the whole body. The timeout applies to each pause, not to the whole upload."""
        too_large = TooLarge(f"The body is over {self._max_body_bytes:,} bytes (--max-request-size).")
        if int(request.headers.get("content-length", 0)) > self._max_body_bytes:
            raise too_large
        bounds = None if request.scope["path"].startswith(_FORM_PATHS) else JsonBounds()
        body = io.BytesIO()
        try:
            async with asyncio.timeout(self._timeout_s) as deadline:
                async for piece in request.stream():
                    if body.tell() + len(piece) > self._max_body_bytes:
                        raise too_large
                    request.state.hold_bytes(len(piece))
                    if bounds:
                        bounds.feed(piece)
                    body.write(piece)
                    deadline.reschedule(asyncio.get_running_loop().time() + self._timeout_s)
        except TimeoutError:
            raise Stalled(f"No more of the body came for {self._timeout_s:g} s (--client-timeout).") from None
        return body.getvalue()

    async def _serve_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the application, and cancels it if the client disconnects first."""

        async def receive_nothing() -> Message:
            return await asyncio.get_running_loop().create_future()

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass  # A piece of a body that nobody reads.

        serving = asyncio.ensure_future(self._app(scope, receive_nothing, send))
        disconnect = asyncio.ensure_future(wait_for_disconnect())
        try:
            await asyncio.wait([serving, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            serving.cancel()
            disconnect.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving


def _authorization(websocket: WebSocket) -> str:
    """The Authorization header, or what stands for it among the subprotocols."""
    for subprotocol in websocket.scope["subprotocols"]:
        if subprotocol.startswith(_KEY_SUBPROTOCOL):
            return f"Bearer {subprotocol.removeprefix(_KEY_SUBPROTOCOL)}"
    return websocket.headers.get("authorization", "")
