"""The rules on which hosts the gateway may fetch from, which prevent server-side request forgery."""

import ipaddress
import socket
from collections.abc import Iterable

from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from triptych_common.errors import ForbiddenUrl, InvalidMedia, quoted

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def is_public(address: str) -> bool:
    """Whether the text is a public IP address in its standard spelling.

    It is false for other spellings, such as 127.1, and for an IPv6 address that wraps a private IPv4 one.
    """
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, ipaddress.IPv6Address):
        inner = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else (ip.ipv4_mapped or ip.sixtofour)
        if inner:
            return is_public(str(inner))
        if ip not in _GLOBAL_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast


def _normalized(host: str) -> str:
    host = host.strip("[]").rstrip(".").lower()
    return host if host.isascii() else str(URL.build(scheme="http", host=host).raw_host)


class UrlGuard(AbstractResolver):
    """A DNS resolver that refuses forbidden hosts.

    If `allowed_hosts` is empty, any host with only public addresses is allowed. Otherwise only those hosts are, at any
    address. As the connection's own resolver it checks the addresses that are really used, which defeats DNS rebinding.
    """

    def __init__(self, resolver: AbstractResolver, allowed_hosts: Iterable[str]) -> None:
        self._resolver = resolver
        self._allowed = {_normalized(host) for host in allowed_hosts}

    def check(self, url: URL) -> None:
        """Checks a URL's scheme and host. Call it before every request: numeric hosts never reach `resolve`."""
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise InvalidMedia("A media URL must be an http(s) URL with a host, or a data URL.")
        host = _normalized(url.raw_host)
        if self._allowed and host not in self._allowed:
            raise ForbiddenUrl(f"The host {quoted(host)} is not in --allowed-media-domains.")
        if ":" in host or host.replace(".", "").isdigit():
            self._check_addresses(host, [host])

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await self._resolver.resolve(host, port, family)
        self._check_addresses(_normalized(host), [result["host"] for result in results])
        return results

    async def close(self) -> None:
        await self._resolver.close()

    def _check_addresses(self, host: str, addresses: Iterable[str]) -> None:
        if host not in self._allowed and not all(map(is_public, addresses)):
            raise ForbiddenUrl(
                f"The host {quoted(host)} is not public; list it in --allowed-media-domains to allow it."
            )
