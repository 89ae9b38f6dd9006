"""One client's HTTP connection, with limits on what it sends while no route is reading."""

import asyncio
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from triptych_common.errors import Stalled, TooLarge
from triptych_common.settings import GatewaySettings
from triptych_gateway.openai.errors import error_json
from triptych_gateway.paths import REALTIME_PATH

_MAX_HEAD_BYTES = 64 << 10
_MAX_PIPELINED_REQUESTS = 128
_MAX_UNWANTED_CHUNKS = 100_000  # Of a body that has been answered already. Each takes a call, however small it is.
_LINGER_BYTES = 1 << 20


class BoundedConnection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol, with limits on a request's head (its first line and headers) and on pipelining.

    A head must be whole within --client-timeout of its first byte, or of the connection's start, and so must the rest
    of a body that was answered early. A body that a route waits for is RequestGuard's concern.
    """

    def __init__(self, *args: Any, settings: GatewaySettings, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout_s = settings.client_timeout
        self._root_path = settings.root_path
        self._is_upgraded = False
        self._timer: asyncio.TimerHandle | None = None
        self._between_requests = False
        self._in_head = False
        self._head_bytes = 0  # Since a head, a piece of a body or a request last ended, so trailers count as well.
        self._unwanted_chunks = 0
        self._linger_bytes: int | None = None  # Once no more is parsed: how much more may arrive.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._between_requests = False
        start = 0
        while start < len(data) and self._linger_bytes is None and not self.transport.is_closing():
            piece = data[start : start + _MAX_HEAD_BYTES - self._head_bytes]
            start += len(piece)
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._is_upgraded:
                return
            self._check_limits()
        if self._linger_bytes is not None:
            self._linger_bytes -= len(data) - start
            if self._linger_bytes < 0:
                self.transport.close()
        self._update_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._between_requests = False
        self._in_head = True

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._in_head = False
        self._head_bytes = 0
        self._unwanted_chunks = 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0
        self._unwanted_chunks += self.cycle.response_complete

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._between_requests = True
        self._head_bytes = 0

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_timer()

    def handle_websocket_upgrade(self) -> None:
        self._is_upgraded = True
        self._cancel_timer()
        super().handle_websocket_upgrade()

    def _should_upgrade(self) -> bool:
        """Any other request that asks for an upgrade is answered as if it had not."""
        if self._owes_a_reply or self.scope["method"] != "GET" or not super()._should_upgrade():
            return False
        return self.url.partition(b"?")[0].decode("latin-1") in (REALTIME_PATH, self._root_path + REALTIME_PATH)

    @property
    def _owes_a_reply(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _check_limits(self) -> None:
        if self._head_bytes == _MAX_HEAD_BYTES:
            message = f"The request line and headers are over {_MAX_HEAD_BYTES:,} bytes."
            self._refuse_head(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message, TooLarge.code)
            self._stop_parsing()
        elif len(self.pipeline) > _MAX_PIPELINED_REQUESTS or self._unwanted_chunks > _MAX_UNWANTED_CHUNKS:
            self._stop_parsing()

    def _stop_parsing(self) -> None:
        """Takes no more requests, and ends the connection after the replies that it owes.

        A little more input is read and dropped, since closing on unread input would reset the connection, and the
        client might never see its reply.
        """
        self._linger_bytes = _LINGER_BYTES
        self._in_head = False
        if self._owes_a_reply:
            self.cycle.keep_alive = False
        elif not self.transport.is_closing() and self.transport.can_write_eof():
            self.transport.write_eof()

    def _update_timer(self) -> None:
        """Keeps the timer running for just as long as the next move is the client's."""
        if self._owes_a_reply or self.transport.is_closing():
            self._cancel_timer()
        elif not self._between_requests:
            self._timer = self._timer or self.loop.call_later(self._timeout_s, self._time_out)
        else:
            self._cancel_timer()
            if self.timeout_keep_alive_task is None:  # The end of a body that was answered early has cancelled it.
                idle_s = self.timeout_keep_alive
                self.timeout_keep_alive_task = self.loop.call_later(idle_s, self.timeout_keep_alive_handler)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _time_out(self) -> None:
        message = f"The request line and headers took over {self._timeout_s:g} s (--client-timeout)."
        self._refuse_head(HTTPStatus.REQUEST_TIMEOUT, message, Stalled.code)
        self.transport.close()

    def _refuse_head(self, status: HTTPStatus, message: str, code: str) -> None:
        """Answers an unfinished head with an error, if there is one and no other reply is under way."""
        if not self._in_head or self._owes_a_reply or self.transport.is_closing():
            return
        reply = JSONResponse(error_json(status, message, code), headers={"Connection": "close"})
        headers = (b"%b: %b" % header for header in (*self.server_state.default_headers, *reply.raw_headers))
        self.transport.write(b"\r\n".join([f"HTTP/1.1 {status:d} {status.phrase}".encode(), *headers, b"", reply.body]))
