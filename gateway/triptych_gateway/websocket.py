"""One client's WebSocket, once its HTTP connection has been upgraded."""

import asyncio
import socket
import time

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame
from websockets.http11 import Request

_RECEIVE_BUFFER_BYTES = 256 << 10
_MAX_FRAMES = 16_384  # Of a message. Each takes memory, however small it is.
_LAST_CLOSE_S = 1.0  # For the client to answer a close, while the gateway stops.


class WebSocketConnection(WebSocketsSansIOProtocol):
    """uvicorn's WebSocket protocol, which leaves it to the route to end an idle session, or one at a shutdown.

    The route finds two things on `websocket.state`: `pinged_at`, the time.monotonic of the client's last ping, and
    `must_end`, which is set when the gateway starts to wait for its connections.
    """

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.conn.debug = False  # Or --uvicorn-log-level debug would log keys and transcripts.
        # A ping waits behind the audio in this buffer, which the system would otherwise grow to many minutes of it.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)

    def handle_connect(self, event: Request) -> None:
        self.app_state = self.app_state | {"pinged_at": 0.0, "must_end": False}
        super().handle_connect(event)

    def handle_cont(self, event: Frame) -> None:
        if len(self.frames) < _MAX_FRAMES:
            super().handle_cont(event)
        elif not self.close_sent:
            self.conn.fail(CloseCode.MESSAGE_TOO_BIG, f"a message may have {_MAX_FRAMES} frames")
            self.handle_parser_exception()

    def handle_ping(self) -> None:
        self.scope["state"]["pinged_at"] = time.monotonic()
        if self.writable.is_set():
            super().handle_ping()
        else:  # The pongs of a client that does not read would pile up.
            self.conn.data_to_send()

    def shutdown(self) -> None:
        if self.close_sent:
            super().shutdown()
        else:
            self.scope["state"]["must_end"] = True
            self.close_timeout = _LAST_CLOSE_S
