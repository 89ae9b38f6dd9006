"""The routes that a batch may call, and a line's body as each takes it."""

import base64
import json
from typing import Any

import aiohttp

from triptych_common.errors import InvalidRequest

SPEECH_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", *SPEECH_ROUTES)


async def encode(route: str, body: dict[str, Any]) -> tuple[str, bytes]:
    """The content type and the bytes to post. Raises InvalidRequest for a body that has no such form."""
    if route not in SPEECH_ROUTES:
        return "application/json", json.dumps(body).encode()
    try:
        form = _speech_form(body)()
        return form.content_type, await form.as_bytes()
    except ValueError as error:
        raise InvalidRequest(f"The body cannot be sent as a form: {error}.") from None


def _speech_form(body: dict[str, Any]) -> aiohttp.FormData:
    """The form for vLLM's spelling of a transcription, which has the recording in `file_url`."""
    header, _, data = str(body.get("file_url")).partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InvalidRequest("`file_url` must hold the recording as a base64 data URL.")
    form = aiohttp.FormData()
    form.add_field("file", base64.b64decode(data), filename="recording")
    for name, value in body.items():
        if name == "file_url" or value is None:
            continue
        for item in value if isinstance(value, list) else [value]:
            field = name.removesuffix("[]") + "[]" if isinstance(value, list) else name
            form.add_field(field, item if isinstance(item, str) else json.dumps(item))
    return form
