"""The HTTP session of a command whose answers may take any time, as long as their connection lives."""

import socket

import aiohttp

from triptych_cli.rest import ServerSettings, one_line

_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}  # A host that is silent for a minute is gone.


def patient_session(server: ServerSettings) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Servers close idle connections after 5 s, and reusing one just then would fail a request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2, socket_factory=_probing_socket),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
        headers=server.headers,
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def connection_problem(error: aiohttp.ClientError | OSError, server: ServerSettings) -> str:
    """Why a call has no whole answer, as one printable line."""
    if isinstance(error.__cause__, ConnectionRefusedError):
        return "connection refused"
    return one_line(str(error), server.api_key) or "timed out"


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A socket with TCP's keepalive, which notices a server that went away without closing it."""
    family, kind, protocol, _, _ = address
    connection = socket.socket(family, kind, protocol)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _PROBES.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
