"""Addresses and listening sockets."""

import asyncio
import contextlib
import ipaddress
import socket
import sys
from collections.abc import Iterator

from triptych_common.errors import StartupError


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    return address.startswith(("127.", "localhost:", "[::1]:"))


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_numeric(address: str) -> bool:
    try:
        ipaddress.ip_address(split(address)[0])
    except ValueError:
        return False
    return True


async def resolve(address: str) -> list[str]:
    """The numeric addresses of HOST:PORT. IPv4 alone if there is any, or a dual-stack server would count twice."""
    if is_numeric(address):
        return [address]
    host, port = split(address)
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    hosts = sorted({str(entry[4][0]) for entry in found})
    return [host_port(each, port) for each in [each for each in hosts if ":" not in each] or hosts]


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. Opened and closed before a slow start, it finds a taken port early."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise StartupError(
            f"cannot listen on {host_port(host, port)}: {cause}; choose another --port or --host"
        ) from None


@contextlib.contextmanager
def reserved(host: str, port: int) -> Iterator[int]:
    """A port for a server that starts later. Linux lets that server take it, but gives it to nobody as a free one."""
    with bind(host, port) as listener:
        family, address = listener.family, listener.getsockname()
    with socket.socket(family) as holder:
        if sys.platform == "linux":
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
        yield address[1]
