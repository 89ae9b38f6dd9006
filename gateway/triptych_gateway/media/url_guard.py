"""Decides which hosts the gateway may fetch from."""

import ipaddress
import socket
from collections.abc import Iterable

from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from triptych_common.errors import ForbiddenUrl, InvalidMedia, quoted

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def is_public(address: str) -> bool:
    """False also for other spellings of an address, such as 127.1, and for a private one inside an IPv6 one."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, ipaddress.IPv6Address):
        if inner := ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour:
            return is_public(str(inner))
        if ip not in _GLOBAL_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast


def _normalized(host: str) -> str:
    host = host.strip("[]").rstrip(".").lower()
    return host if host.isascii() else str(URL.build(scheme="http", host=host).raw_host)


class UrlGuard(AbstractResolver):
    """As the connection's own resolver it checks the very addresses that are used, so DNS cannot switch them."""

    def __init__(self, resolver: AbstractResolver, allowed_hosts: Iterable[str]) -> None:
        self._resolver, self._allowed = resolver, {_normalized(host) for host in allowed_hosts}

    def check(self, url: URL) -> None:
        """For the first URL and each redirect. Numeric hosts never reach `resolve`."""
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
