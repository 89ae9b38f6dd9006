"""A container's health check, which exits with 0 if the service is healthy. It speaks no TLS.

    python -m triptych_cli.probe HOST:PORT                   a gRPC service
    python -m triptych_cli.probe http://HOST:PORT/health     the gateway

It runs every few seconds on the model's own cores, and importing grpc or urllib would be most of its cost. So it sends
a fixed request on a socket. `triptych_common.rpc.channels.is_serving` is its plain twin.
"""

import io
import socket
import sys

_TIMEOUT_S = 8.0

# HTTP/2, as in RFC 9113.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _SETTINGS = 0, 1, 4
_END_STREAM, _END_HEADERS = 1, 4
_FRAME_HEAD_BYTES = 9

# grpc.health.v1. A message follows a byte for its compression and four for its length.
_CHECK_HEADERS = {
    b":method": b"POST",
    b":scheme": b"http",
    b":path": b"/grpc.health.v1.Health/Check",
    b":authority": b"localhost",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
}
_EMPTY_REQUEST = b"\0\0\0\0\0"
_SERVING = b"\0\0\0\0\x02\x08\x01"


def is_healthy(target: str) -> bool:
    """Whether a gRPC service reports SERVING, or a URL answers with 200."""
    address, _, path = target.removeprefix("http://").partition("/")
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _TIMEOUT_S) as peer, peer.makefile("rb") as reply:
            if target.startswith("http://"):
                peer.sendall(f"GET /{path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n".encode())
                return reply.read().startswith(b"HTTP/1.1 200 ")
            peer.sendall(_check_call())
            return _body_of_call(reply) == _SERVING
    except OSError:
        return False


def _check_call() -> bytes:
    headers = b"".join(b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in _CHECK_HEADERS.items())
    call = _frame(_HEADERS, _END_HEADERS, 1, headers) + _frame(_DATA, _END_STREAM, 1, _EMPTY_REQUEST)
    return _PREFACE + _frame(_SETTINGS, 0, 0, b"") + call


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def _body_of_call(reply: io.BufferedIOBase) -> bytes:
    """Reads frames up to the call's trailers, or until the peer hangs up."""
    body = b""
    while len(head := reply.read(_FRAME_HEAD_BYTES)) == _FRAME_HEAD_BYTES:
        kind, flags = head[3:5]
        payload = reply.read(int.from_bytes(head[:3]))
        if kind == _DATA:
            body += payload
        elif kind == _HEADERS and flags & _END_STREAM:
            break
    return body


if __name__ == "__main__":
    sys.exit(0 if is_healthy(sys.argv[1]) else 1)
