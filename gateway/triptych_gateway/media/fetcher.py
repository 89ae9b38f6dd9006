"""Fetching of media URLs, within the limits on size, time and redirects."""

import asyncio
import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from triptych_common import VERSION
from triptych_common.errors import ForbiddenUrl, InvalidMedia, TooLarge, quoted
from triptych_common.settings import GatewaySettings
from triptych_gateway.media.data_urls import decode_data_url, is_data_url
from triptych_gateway.media.url_guard import UrlGuard

_MAX_REDIRECTS = 5
_MAX_URL_CHARS = 16_384
_REDIRECTS = (301, 302, 303, 307, 308)


def _parse(text: str) -> URL:
    """Parses a URL, or returns an empty one if the text is invalid or too long.

    Percent escapes stay as they were written, since normalizing them would break a signed URL.
    """
    if len(text) > _MAX_URL_CHARS:
        return URL()
    try:
        url, written = URL(text.strip()), urlsplit(text.strip())
        path, query = (quote(part, safe="%/:?@!$&'()*+,;=[]") for part in (written.path, written.query))
        return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)
    except ValueError:
        return URL()


class MediaAllowance:
    """The bytes that one request's media may add up to, so that short URLs cannot get round the body limit.

    `hold_bytes` is called with each amount spent, to charge it to the gateway's own ByteBudget as well.
    """

    def __init__(self, total_bytes: int, hold_bytes: Callable[[int], None] = lambda _: None) -> None:
        self._hold_bytes = hold_bytes
        self._total_bytes = self._left_bytes = total_bytes

    def spend(self, size_bytes: int) -> None:
        """Counts bytes against the allowance, and raises TooLarge once it is exceeded."""
        self._left_bytes -= size_bytes
        if self._left_bytes < 0:
            raise TooLarge(f"The request's media is over {self._total_bytes:,} bytes in all (--max-request-size).")
        self._hold_bytes(size_bytes)


async def _collect(pieces: Iterable[bytes], allowance: MediaAllowance) -> bytes:
    """Joins the pieces and charges them to `allowance`. Other requests get a turn after each."""
    data = io.BytesIO()
    for piece in pieces:
        allowance.spend(len(piece))
        data.write(piece)
        await asyncio.sleep(0)
    return data.getvalue()


class MediaFetcher:
    """A reader of data, file and http(s) URLs, shared by all requests. It keeps no cookies and no DNS cache."""

    def __init__(self, settings: GatewaySettings, resolver: AbstractResolver | None = None) -> None:
        self._settings = settings
        self._guard = UrlGuard(resolver or aiohttp.ThreadedResolver(), settings.allowed_media_domains)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=self._guard, use_dns_cache=False, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            headers={"User-Agent": f"triptych/{VERSION}", "Accept-Encoding": "identity"},
        )

    async def close(self) -> None:
        await self._session.close()
        await self._guard.close()

    async def fetch(self, text: str, allowance: MediaAllowance, is_video: bool = False) -> bytes:
        """Returns the bytes that a URL names, and charges them to `allowance`. Failures are RequestErrors."""
        if is_data_url(text):
            return await _collect(decode_data_url(text, is_video), allowance)
        url = _parse(text)
        if url.scheme == "file":
            return await self._read_file(url, allowance)
        try:
            async with asyncio.timeout(self._settings.media_fetch_timeout):
                return await self._download(url, allowance)
        except TimeoutError:
            cause = f"it took over {self._settings.media_fetch_timeout:g} s (--media-fetch-timeout)"
        except aiohttp.ClientConnectorDNSError:
            cause = "the name does not resolve"
        except aiohttp.ClientSSLError:
            cause = "the TLS handshake or certificate check failed"
        except aiohttp.ClientConnectorError:
            cause = "no connection could be made"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = f"the transfer failed ({type(error).__name__})"
        # Only the host is named, since a URL may hold a signature.
        raise InvalidMedia(f"Cannot fetch from {quoted(url.raw_host or '')}: {cause}.")

    async def _download(self, url: URL, allowance: MediaAllowance) -> bytes:
        """Downloads a URL. Redirects are followed here and not by aiohttp, so that the guard checks each one."""
        for _ in range(_MAX_REDIRECTS + 1):
            self._guard.check(url)
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and "Location" in response.headers:
                    url = _parse(urljoin(str(url), response.headers["Location"]))
                    continue
                if response.status != 200:
                    raise InvalidMedia(f"Cannot fetch from {quoted(url.raw_host or '')}: HTTP {response.status}.")
                self._check_size(response.content_length or 0)
                data = bytearray()
                async for piece in response.content.iter_any():
                    self._check_size(len(data) + len(piece))
                    allowance.spend(len(piece))
                    data += piece
                return bytes(data)
        raise InvalidMedia(f"The URL redirects more than {_MAX_REDIRECTS} times.")

    async def _read_file(self, url: URL, allowance: MediaAllowance) -> bytes:
        """Reads a file, which must be under --allowed-local-media-path once its links are resolved."""
        if not (root := self._settings.allowed_local_media_path):
            raise ForbiddenUrl("file:// URLs need --allowed-local-media-path.")
        try:
            path = Path(os.path.realpath(url.path))
            if url.raw_host not in (None, "", "localhost") or not path.is_relative_to(os.path.realpath(root)):
                raise ForbiddenUrl("The file is not under --allowed-local-media-path.")
            if not path.is_file():
                raise InvalidMedia(f"There is no file {quoted(url.path)}.")
            self._check_size(size := path.stat().st_size)
            allowance.spend(size)
            with path.open("rb") as file:
                return await asyncio.to_thread(file.read, size)
        except (OSError, ValueError) as error:
            raise InvalidMedia(f"Cannot read {quoted(url.path)}: {getattr(error, 'strerror', error)}.") from None

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._settings.max_media_fetch_size:
            raise TooLarge(f"The file is over {self._settings.max_media_fetch_size:,} bytes (--max-media-fetch-size).")
