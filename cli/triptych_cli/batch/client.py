"""A batch's HTTP client."""

import contextlib
import email.utils
import io
import json
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Self

import aiohttp

from triptych_cli.batch import payloads
from triptych_cli.batch.settings import BatchSettings
from triptych_cli.rest import error_message, one_line
from triptych_cli.session import connection_problem, patient_session

_PIECE_BYTES = 1 << 18
_QUESTION_TIMEOUT = aiohttp.ClientTimeout(total=30)


@dataclass(frozen=True)
class Reply:
    """What came of one call. The `status` is 0 if no whole answer did."""

    status: int
    body: dict[str, Any] | None = None  # None unless the server sent a JSON object.
    problem: str = ""  # One printable line, which is empty if the call succeeded.
    request_id: str = ""
    retry_after_s: float | None = None

    @property
    def cause(self) -> str:
        return f"HTTP {self.status}: {self.problem}" if self.status else self.problem


class Upload:
    """A request's bytes, which are let go once they are sent, while the answer may still take minutes."""

    def __init__(self, content_type: str, data: bytes, on_sent: Callable[[], None]) -> None:
        self.headers = {"Content-Type": content_type, "Content-Length": str(len(data))}
        self._data = io.BytesIO(data)
        self._on_sent = on_sent

    async def pieces(self) -> AsyncIterator[bytes]:
        while not self._data.closed and (piece := self._data.read(_PIECE_BYTES)):
            yield piece
        self.close()

    def close(self) -> None:
        self._data.close()
        self._on_sent()


class Client:
    """An HTTP session with the server. An answer may take any time, as long as its connection lives."""

    def __init__(self, settings: BatchSettings) -> None:
        self._settings = settings
        self._session = patient_session(settings)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, route: str, **query: str | int) -> Reply:
        return await self._call("GET", route, params=query, timeout=_QUESTION_TIMEOUT)

    async def post(self, route: str, upload: Upload) -> Reply:
        with contextlib.closing(upload):
            return await self._call("POST", route, data=upload.pieces(), headers=upload.headers)

    async def _call(self, method: str, route: str, **options: Any) -> Reply:
        url = self._settings.url + route
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as response:
                text = (await response.read()).decode(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            return Reply(0, problem=connection_problem(error, self._settings))
        is_transcript = response.status == 200 and route in payloads.SPEECH_ROUTES
        is_plain = is_transcript and response.content_type in ("text/plain", "text/vtt")
        body = _plain_transcript(text, response) if is_plain else _json_object(text)
        problem = ""
        if response.status != 200:
            message = error_message(body) if body else response.reason or ""
            problem = one_line(message, self._settings.api_key) or "no reason given"
        elif body is None:
            problem = "the answer is not a JSON object"
        request_id = response.headers.get("X-Request-Id", "")
        return Reply(response.status, body, problem, request_id, _seconds(response.headers.get("Retry-After", "")))


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _plain_transcript(text: str, response: aiohttp.ClientResponse) -> dict[str, Any]:
    """A transcript in the format `text`, `srt` or `vtt` as an object, with the usage from its headers."""
    counts = {f"{side}_tokens": response.headers.get(f"X-Usage-{side}-Tokens", "") for side in ("input", "output")}
    return {"text": text, "usage": {name: int(count) for name, count in counts.items() if count.isdecimal()}}


def _seconds(retry_after: str) -> float | None:
    """The wait that a Retry-After header asks for, as a number or as a date. None if it is neither."""
    with contextlib.suppress(ValueError):
        return max(0.0, seconds) if math.isfinite(seconds := float(retry_after)) else None
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
