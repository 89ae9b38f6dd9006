"""The pieces of JSON that replies share: errors, reports and server-sent events."""

import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import JSONResponse, StreamingResponse

from triptych.v1 import common_pb2
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_common.media import SAMPLE_RATE

Json = dict[str, Any]
Answer = tuple[pb.Accepted, AsyncIterator[pb.GenerateResponse]]  # The events end with Finished.

DONE = "data: [DONE]\n\n"

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def error_json(status: int, message: str, code: str, param: str | None = None) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: RequestError) -> JSONResponse:
    status = error.http_status
    return JSONResponse(error_json(status, error.message, error.code, error.param), status, _ERROR_HEADERS.get(status))


def fields_json(message: Any) -> Json:
    """Every field, zeros included."""
    return {
        field.name: fields_json(getattr(message, field.name)) if field.message_type else getattr(message, field.name)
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
    stages = {"fetch_ms": fetch_ms} | fields_json(timings)
    for since_arrival in ("first_token_ms", "total_ms"):
        stages[since_arrival] += fetch_ms
    return {name: round(value, 3) for name, value in stages.items()}


def report_json(finished: pb.Finished, fetch_ms: float) -> Json:
    return {"media": list(map(media_json, finished.media)), "timings": timings_json(finished.timings, fetch_ms)}


def token_text(token: pb.Logprob) -> str:
    return token.text.decode(errors="backslashreplace")


def logprobs_json(position: pb.TokenLogprobs) -> Json:
    def entry(token: pb.Logprob) -> Json:
        return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.text)}

    return entry(position.chosen) | {"top_logprobs": list(map(entry, position.top))}


def server_sent(payload: Json) -> str:
    """ASCII only, since some clients split lines at U+2028 and its kin."""
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"


def error_event(error: RequestError) -> str:
    """No [DONE] follows it, so that the stream cannot pass for a whole answer."""
    return server_sent(error_json(error.http_status, error.message, error.code, error.param))


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=unbuffered, media_type="text/event-stream")
