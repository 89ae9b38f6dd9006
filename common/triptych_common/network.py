"""Addresses and listening sockets."""

import socket

from triptych_common.errors import StartupError


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    return address.startswith(("127.", "localhost:", "[::1]:"))


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. Opened and closed before a slow start, it finds a taken port early."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise StartupError(
            f"cannot listen on {host_port(host, port)}: {cause}; choose another --port or --host"
        ) from None
