"""Generate's events, and errors, as OpenAI's JSON."""

import json
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import JSONResponse, StreamingResponse

from triptych.v1 import common_pb2
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_common.media import SAMPLE_RATE

Json = dict[str, Any]

DONE = "data: [DONE]\n\n"

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def error_json(status: int, message: str, code: str, param: str | None = None) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: RequestError) -> JSONResponse:
    status = error.http_status
    return JSONResponse(error_json(status, error.message, error.code, error.param), status, _ERROR_HEADERS.get(status))


def _fields(message: Any) -> Json:
    """Every field, zeros included."""
    return {
        field.name: _fields(getattr(message, field.name)) if field.message_type else getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
    }


def media_json(report: pb.MediaReport) -> Json:
    cache = {"cache": pb.CacheOutcome.Name(report.cache).removeprefix("CACHE_OUTCOME_").lower()} if report.cache else {}
    kind = common_pb2.Modality.Name(report.modality).removeprefix("MODALITY_").lower()
    size = {field.name: value for field, value in report.size.ListFields()}
    if samples := size.pop("samples", 0):
        size["duration_s"] = samples / SAMPLE_RATE
    return {"type": kind, "tokens": report.tokens, **size, "downsized": report.downsized, **cache}


def timings_json(timings: pb.Timings, fetch_ms: float) -> Json:
    stages = {"fetch_ms": fetch_ms} | _fields(timings)
    for since_arrival in ("first_token_ms", "total_ms"):
        stages[since_arrival] += fetch_ms
    return {name: round(value, 3) for name, value in stages.items()}


def server_sent(payload: Json) -> str:
    """ASCII only, since some clients split lines at U+2028 and its kin."""
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"


def error_event(error: RequestError) -> str:
    """No [DONE] follows it, so that the stream cannot pass for a whole answer."""
    return server_sent(error_json(error.http_status, error.message, error.code, error.param))


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=unbuffered, media_type="text/event-stream")


class ChatReply:
    """One answer, whole or in chunks. `events` is what follows `accepted`, and ends with Finished."""

    def __init__(self, accepted: pb.Accepted, events: AsyncIterator[pb.GenerateResponse], fetch_ms: float) -> None:
        self._events, self._fetch_ms = events, fetch_ms
        self._head = {"id": f"chatcmpl-{accepted.request_id}", "created": int(time.time()), "model": accepted.model}

    async def whole(self) -> Json:
        pieces, finished = [], pb.Finished()
        async for event in self._events:
            pieces.append(event.delta.text)
            finished = event.finished
        message = {"role": "assistant", "content": "".join(pieces), "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _reason(finished)}
        reply = self._head | {"object": "chat.completion", "choices": [choice], "usage": _fields(finished.usage)}
        return reply | self._report(finished)

    async def chunks(self, include_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})

        def chunk(delta: Json, finish_reason: str | None = None) -> Json:
            return head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}]}

        yield server_sent(chunk({"role": "assistant", "content": ""}))
        try:
            async for event in self._events:
                if event.delta.text:
                    yield server_sent(chunk({"content": event.delta.text}))
                elif event.HasField("finished"):
                    last = chunk({}, _reason(event.finished))
                    if include_usage:
                        yield server_sent(last)
                        last = head | {"choices": [], "usage": _fields(event.finished.usage)}
                    yield server_sent(last | self._report(event.finished))
            yield DONE
        except RequestError as error:
            yield error_event(error)

    def _report(self, finished: pb.Finished) -> Json:
        media = [media_json(report) for report in finished.media]
        return {"media": media, "timings": timings_json(finished.timings, self._fetch_ms)}


def _reason(finished: pb.Finished) -> str:
    return _FINISH_REASONS[finished.choices[0].finish_reason]
