"""Addresses and listening sockets."""

import asyncio
import contextlib
import ipaddress
import socket
import sys
from collections.abc import Iterator

from triptych_common.errors import StartupError


def host_port(host: str, port: int) -> str:
    """Joins a host and a port, with brackets round an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str) -> tuple[str, int]:
    """Splits HOST:PORT. It is the inverse of `host_port`."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_numeric(address: str) -> bool:
    """Whether the host of HOST:PORT is an IP address, and so needs no look-up."""
    try:
        ipaddress.ip_address(split(address)[0])
    except ValueError:
        return False
    return True


async def resolve(address: str) -> list[str]:
    """The numeric addresses of HOST:PORT: only the IPv4 ones if there are any, so that no server counts twice."""
    if is_numeric(address):
        return [address]
    host, port = split(address)
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    hosts = sorted({str(entry[4][0]) for entry in found})
    ipv4_hosts = [each for each in hosts if ":" not in each]
    return [host_port(each, port) for each in ipv4_hosts or hosts]


def bind(host: str, port: int) -> socket.socket:
    """Opens a listening socket, or raises StartupError. Open and close one to find a taken port before loading."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise StartupError(
            f"cannot listen on {host_port(host, port)}: {cause}; choose another --port or --host"
        ) from None


@contextlib.contextmanager
def reserved(host: str, port: int) -> Iterator[int]:
    """Reserves a port for a server that starts within the block, and yields its number.

    On Linux that server can bind the port, but the system does not hand it out as a free one. Elsewhere the port is
    only checked.
    """
    with bind(host, port) as listener:
        family = listener.family
        address = listener.getsockname()
    with socket.socket(family) as holder:
        if sys.platform == "linux":
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
        yield address[1]
