"""Server-sent events, which carry every streamed reply."""

import itertools
import json
from collections.abc import AsyncIterator, Iterator

from starlette.responses import StreamingResponse

from triptych_common.errors import RequestError
from triptych_gateway.openai.errors import error_json
from triptych_gateway.openai.json_text import in_blocks, json_pieces
from triptych_gateway.openai.turns import CHARS_PER_TURN, taking_turns
from triptych_gateway.openai.types import Json

DONE = "data: [DONE]\n\n"

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=list).encode


def event_blocks(payload: Json, name: str | None = None) -> Iterator[str]:
    """Yields one event, in several blocks if it is long.

    It is ASCII only, since some clients split lines at characters such as U+2028.
    """
    opening = f"event: {name}\ndata: " if name else "data: "
    return in_blocks(itertools.chain([opening], json_pieces(payload, ascii_only=True), ["\n\n"]))


def sse_event(payload: Json) -> str:
    """The text of `event_blocks` for a short event, made in one call since every token has one."""
    return f"data: {_encode(payload)}\n\n"


def error_event(error: RequestError) -> str:
    """The event that ends a failed stream. No [DONE] follows it, so the answer cannot pass for a complete one."""
    return sse_event(error_json(error.http_status, error.message, error.code, error.param))


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    """A streaming response, with the headers that stop proxies from buffering it."""
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        taking_turns(events, CHARS_PER_TURN, len), headers=unbuffered, media_type="text/event-stream"
    )
