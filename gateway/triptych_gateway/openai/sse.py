"""Server-sent events, which carry every streamed reply."""

import json
from collections.abc import AsyncIterator

from starlette.responses import StreamingResponse

from triptych_common.errors import RequestError
from triptych_gateway.openai.errors import error_json
from triptych_gateway.openai.types import Json

DONE = "data: [DONE]\n\n"


def sse_event(payload: Json) -> str:
    """Formats one event. It is ASCII only, since some clients split lines at characters such as U+2028."""
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"


def error_event(error: RequestError) -> str:
    """The event that ends a failed stream. No [DONE] follows it, so the answer cannot pass for a complete one."""
    return sse_event(error_json(error.http_status, error.message, error.code, error.param))


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    """A streaming response, with the headers that stop proxies from buffering it."""
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=unbuffered, media_type="text/event-stream")
