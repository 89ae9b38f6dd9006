"""The calls that `triptych transcribe` makes."""

import json
from collections.abc import Callable
from typing import Any, BinaryIO

import aiohttp

from triptych_cli.rest import error_message, one_line
from triptych_cli.session import connection_problem
from triptych_cli.transcribe.errors import RecordingFailed
from triptych_cli.transcribe.settings import RESPONSE_FORMATS, TranscribeSettings
from triptych_common.errors import StartupError, quoted

_MAX_EVENT_BYTES = 256 << 20  # The last one has the whole transcript.
_QUESTION_TIMEOUT = aiohttp.ClientTimeout(total=30)

OnProgress = Callable[[float, float], None]
"""Is given how far a recording is transcribed and how long it is, in seconds."""


class Client:
    """Transcribes with one model of a server. An empty `model` leaves the choice to the server."""

    def __init__(self, session: aiohttp.ClientSession, settings: TranscribeSettings, model: str) -> None:
        self._session = session
        self._settings = settings
        self._model = model

    async def check_server(self) -> None:
        """Raises StartupError for a wrong address, key or model, which is then known before a long upload."""
        url = self._settings.url
        try:
            async with self._session.get(f"{url}/v1/models", timeout=_QUESTION_TIMEOUT) as response:
                if response.status != 200:
                    raise await self._refusal(response)
                models = json.loads(await response.read())["data"]
            names = [model["id"] for model in models if model["transcribes"]]
        except (aiohttp.ClientError, OSError) as error:
            raise self._settings.no_answer(connection_problem(error, self._settings)) from None
        except RecordingFailed as failure:
            raise StartupError(f"{url} lists no model: {failure}") from None
        except (ValueError, KeyError, TypeError):
            raise StartupError(f"{url} is not a Triptych gateway") from None
        if not names:
            raise StartupError(f"{url} serves no model that transcribes, such as openai/whisper-tiny")
        if self._model and self._model not in names:
            raise StartupError(f"{url} transcribes with {one_line(', '.join(names))}, not {quoted(self._model)}")

    async def transcribe(self, recording: BinaryIO, on_progress: OnProgress) -> dict[str, Any]:
        """Uploads a file as it reads it, and returns the fields of the stream's last event."""
        url = f"{self._settings.url}/v1/audio/{'translations' if self._settings.translate else 'transcriptions'}"
        options: dict[str, Any] = {"allow_redirects": False, "read_bufsize": _MAX_EVENT_BYTES}
        try:
            async with self._session.post(url, data=self._form(recording), **options) as response:
                if response.status != 200:
                    raise await self._refusal(response)
                return await self._follow(response, on_progress)
        except aiohttp.ClientConnectorError as error:
            raise self._settings.no_answer(connection_problem(error, self._settings)) from None
        except (aiohttp.ClientError, OSError):
            raise RecordingFailed("the connection broke off") from None

    def _form(self, recording: BinaryIO) -> aiohttp.FormData:
        form = aiohttp.FormData(
            {
                "model": self._model,
                "language": self._settings.language,
                "prompt": self._settings.prompt,
                "hotwords": self._settings.hotwords,
                "response_format": RESPONSE_FORMATS[self._settings.format],
                "timestamp_granularities[]": "word" if self._settings.word_times else "segment",
                "stream": "true",
                "stream_continuous_usage_stats": "true",  # For its first event, which has the duration before any text.
            }
        )
        form.add_field("file", recording, filename="recording")
        return form

    async def _follow(self, response: aiohttp.ClientResponse, on_progress: OnProgress) -> dict[str, Any]:
        transcript = None
        async for line in response.content:  # To its end, since a client that leaves early aborts its request.
            is_event = line.startswith(b"data: {") and line.endswith(b"\n")
            event = json.loads(line.removeprefix(b"data: ")) if is_event else {}
            if "error" in event:
                raise RecordingFailed(one_line(error_message(event)))
            if "position" in event:
                on_progress(event["position"], event["duration"])
            if event.pop("type", "") == "transcript.text.done":
                transcript = event
        if transcript is None:
            raise RecordingFailed("the answer broke off")
        return transcript

    async def _refusal(self, response: aiohttp.ClientResponse) -> StartupError | RecordingFailed:
        try:
            error = json.loads(await response.read())["error"]
            message, param = one_line(error["message"], self._settings.api_key), error["param"]
        except (ValueError, KeyError, TypeError):  # A proxy's is not in OpenAI's format.
            message, param = one_line(f"HTTP {response.status} {response.reason}"), None
        if response.status in (401, 403):
            return self._settings.key_refusal(message)
        is_about_flags = response.status in (400, 404) and param not in (None, "file")
        return StartupError(message) if is_about_flags else RecordingFailed(message)
