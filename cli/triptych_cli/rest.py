"""What the commands that call a REST server share: its URL and key, and its messages."""

import contextlib
import datetime
import re
import resource
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from triptych_common.errors import StartupError
from triptych_common.settings import setting

SOME_FAILED = 3
"""The exit status when a command has tried all of its inputs, and some have failed."""

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _base_url(text: str) -> str:
    """Parses a server's address, which may lack the scheme or end in /v1."""
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or "@" in url.netloc:
        raise ValueError("expected http://HOST:PORT, with no user or query")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


def _first_key(text: str) -> str | None:
    """Parses the first of several keys. The gateway reads the same variable, and accepts a list."""
    return next(iter(text.split()), None)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The server that a command calls."""

    url: str = setting("http://127.0.0.1:8000", _base_url, "URL", "The server, with or without /v1.")
    api_key: str | None = setting(None, _first_key, "KEY", "The server's key, if it has one.")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def no_answer(self, cause: str) -> StartupError:
        return StartupError(f"no answer from {self.url} ({cause}); is `triptych serve` running?")

    def key_refusal(self, cause: str) -> StartupError:
        problem = "does not accept this API key" if self.api_key else "needs an API key"
        return StartupError(f"{self.url} {problem} ({cause}); give it with --api-key or TRIPTYCH_API_KEY")


def error_message(reply: dict[str, Any]) -> str:
    """The message of an error, in OpenAI's shape or in another server's."""
    error = reply.get("error") or reply
    return str(error.get("message") or error if isinstance(error, dict) else error)


def without_controls(text: str) -> str:
    """A model's text without what a terminal would obey, but for tabs and line feeds."""
    return _TERMINAL_CONTROLS.sub("", text)


def printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def one_line(message: str, api_key: str | None = None) -> str:
    """A message as one short printable line, without the API key, which some servers quote when they refuse it."""
    if api_key:
        message = message.replace(api_key, "***")
    return printable(" ".join(message.split()))[:300]


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def allow_many_sockets() -> None:
    """Raises the limit on open files as far as it goes, since each request in flight holds a socket."""
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
