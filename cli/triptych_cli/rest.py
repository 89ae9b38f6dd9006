"""What the commands that call a REST server share: its URL and key, and its messages."""

import contextlib
import resource
from typing import Any
from urllib.parse import urlsplit


def base_url(text: str) -> str:
    """Parses a server's address, which may lack the scheme or end in /v1."""
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or "@" in url.netloc:
        raise ValueError("expected http://HOST:PORT, with no user or query")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


def first_key(text: str) -> str | None:
    """Parses the first of several keys. The gateway reads the same variable, and accepts a list."""
    return next(iter(text.split()), None)


def error_message(reply: dict[str, Any]) -> str:
    """The message of an error, in OpenAI's shape or in another server's."""
    error = reply.get("error") or reply
    return str(error.get("message") or error if isinstance(error, dict) else error)


def printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def one_line(message: str, api_key: str | None = None) -> str:
    """A message as one short printable line, without the API key, which some servers quote when they refuse it."""
    if api_key:
        message = message.replace(api_key, "***")
    return printable(" ".join(message.split()))[:300]


def allow_many_sockets() -> None:
    """Raises the limit on open files as far as it goes, since each request in flight holds a socket."""
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
