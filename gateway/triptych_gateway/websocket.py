"""One client's WebSocket, once its HTTP connection has been upgraded."""

import asyncio
import socket
import time

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request

_RECEIVE_BUFFER_BYTES = 256 << 10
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

    def handle_ping(self) -> None:
        self.scope["state"]["pinged_at"] = time.monotonic()
        super().handle_ping()

    def shutdown(self) -> None:
        if self.close_sent:
            super().shutdown()
        else:
            self.scope["state"]["must_end"] = True
            self.close_timeout = _LAST_CLOSE_S
