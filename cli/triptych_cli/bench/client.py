"""The load test's HTTP client, which sends requests and times their streams."""

import asyncio
import json
from collections.abc import AsyncIterator
from time import perf_counter
from typing import Any, Self

import aiohttp

from triptych_cli.bench.record import Record
from triptych_cli.bench.settings import BenchSettings
from triptych_cli.bench.spool import Body
from triptych_cli.bench.workload import Workload
from triptych_cli.rest import error_message, one_line
from triptych_common.errors import StartupError

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


class _Failure(Exception):
    """A failed request. Its arguments are the cause, as the report groups it, and a message."""


class Client:
    """An HTTP session with the server under test. It sets no limit on concurrent connections."""

    def __init__(self, settings: BenchSettings, connect_timeout: float | None = None) -> None:
        self._settings = settings
        self._session = aiohttp.ClientSession(
            # Servers close idle connections after 5 s, and reusing one just then would fail a request.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(connect=connect_timeout),
            headers={"Accept-Encoding": "identity", **settings.headers},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        """The name of the first model in /v1/models."""
        url = f"{self._settings.url}/v1/models"
        try:
            async with asyncio.timeout(30), self._session.get(url, allow_redirects=False) as response:
                if response.status != 200:
                    reason = self._line(await _refusal(response))
                    raise StartupError(f"{url} answered with HTTP {response.status}: {reason}")
                return str(json.loads(await response.read())["data"][0]["id"])
        except (aiohttp.ClientError, OSError) as error:
            raise StartupError(f"no answer from {url} ({self._line(str(error)) or 'timed out'})") from None
        except _MALFORMED:
            raise StartupError(f"{url} lists no model; give --model") from None

    async def send(self, workload: Workload, body: Body, due: float | None = None) -> Record:
        """Sends one request and returns its record, which holds the cause if it failed.

        `due` is when the request should have been sent. Latencies count from then, so a late client does not hide them.
        """
        now = perf_counter()
        record = Record(start=now if due is None else due, sent=now)
        url = self._settings.url + workload.route
        headers = {"Content-Type": workload.content_type, "Content-Length": str(body.size)}
        try:
            async with (
                asyncio.timeout(self._settings.request_timeout),
                self._session.post(url, data=body.pieces(), headers=headers, allow_redirects=False) as response,
            ):
                await self._follow(response, record)
            return record
        except _Failure as failure:
            cause, message = failure.args
        except TimeoutError as error:
            cause, message = "timeout", str(error) or f"not finished after {self._settings.request_timeout:g} s"
        except aiohttp.ClientPayloadError:
            cause, message = "incomplete", "the stream broke off"
        except (aiohttp.ClientError, OSError) as error:
            cause, message = "connection", str(error)
        except _MALFORMED as error:
            cause, message = "malformed", f"an event is not in OpenAI's format ({error})"
        record.end = perf_counter()
        record.cause = cause
        record.message = self._line(message)
        return record

    async def _follow(self, response: aiohttp.ClientResponse, record: Record) -> None:
        """Reads the stream into `record`, and raises _Failure unless it is a complete answer."""
        if response.status != 200:
            raise _Failure(f"http_{response.status}", await _refusal(response))
        if response.content_type != "text/event-stream":
            raise _Failure("malformed", f"the answer is {response.content_type}, not a stream")
        finished = False
        async for now, event in _events(response):
            if event.get("error") or "error" in (event.get("type"), event.get("object")):
                raise _Failure("error_event", error_message(event))
            choice = (event.get("choices") or [{}])[0]
            delta = choice.get("delta") or {}
            reason = choice.get("finish_reason")
            if reason in ("abort", "error"):
                raise _Failure("error_event", f"finish_reason is {reason}")
            transcribed = event.get("type") == "transcript.text.delta" and event.get("delta")
            if transcribed or any(map(delta.get, _TEXT_FIELDS)):
                record.chunks.append(now)
                finished = False  # vLLM finishes each window of a long recording.
            if reason or event.get("type") == "transcript.text.done":
                record.end = now
                finished = True
            if usage := event.get("usage"):
                record.prompt_tokens = _count(usage, "prompt_tokens", "input_tokens")
                record.completion_tokens = _count(usage, "completion_tokens", "output_tokens")
                record.cached_tokens = _count(usage.get("prompt_tokens_details") or {}, "cached_tokens")
        if not finished:
            raise _Failure("incomplete", "the stream ended without finishing")
        if self._settings.endpoint == "chat" and not record.output_tokens:
            raise _Failure("empty", "the answer has no tokens")

    def _line(self, message: str) -> str:
        return one_line(message, self._settings.api_key)


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, Any]]:
    """Yields each event with the time at which it was read. It reads past [DONE], to keep the connection reusable."""
    rest = b""
    async for data in response.content.iter_any():
        now = perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() not in (b"", b"[DONE]"):
                yield now, json.loads(line[5:])


def _count(usage: dict[str, Any], *names: str) -> int | None:
    """The first of these usage fields that the server sent, or None."""
    return next((int(usage[name]) for name in names if usage.get(name) is not None), None)


async def _refusal(response: aiohttp.ClientResponse) -> str:
    """The error message of a response that is not a 200."""
    text = await response.text(errors="replace")
    try:
        return error_message(json.loads(text))
    except _MALFORMED:
        return text or str(response.reason)
