"""The REST routes."""

import asyncio
import time
import uuid
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from triptych.v1 import llm_pb2
from triptych_common import VERSION
from triptych_common.errors import ModelNotFound, RequestError, quoted
from triptych_gateway.backends import Backends, backends_of, take_body
from triptych_gateway.fetching import Allowance
from triptych_gateway.replies import ChatReply, Json, event_stream, media_json
from triptych_gateway.requests import generate_request
from triptych_gateway.schema import ChatRequest, parse_chat

router = APIRouter()

_CHAT_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/ChatRequest"}}},
    }
}
_INLINE_PARSE_BYTES = 1 << 20


async def _read_chat(request: Request) -> tuple[ChatRequest, llm_pb2.GenerateRequest]:
    backends, body = backends_of(request), take_body(request)
    chat = parse_chat(body) if len(body) < _INLINE_PARSE_BYTES else await asyncio.to_thread(parse_chat, body)
    allowance = Allowance(backends.max_request_bytes)
    return chat, await generate_request(chat, f"chatcmpl-{uuid.uuid4().hex}", backends.fetcher, allowance)


@router.post("/v1/chat/completions", openapi_extra=_CHAT_BODY)
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, whole or as server-sent events."""
    started = time.perf_counter()
    chat, call = await _read_chat(request)
    fetch_ms = (time.perf_counter() - started) * 1e3
    reply = ChatReply(*await backends_of(request).llm.generate(call, request.state.cleanup), fetch_ms)
    include_usage = bool(chat.stream_options and chat.stream_options.include_usage)
    response = event_stream(reply.chunks(include_usage)) if chat.stream else JSONResponse(await reply.whole())
    response.headers["X-Request-Id"] = call.request_id
    return response


@router.post("/tokenize", openapi_extra=_CHAT_BODY)
async def tokenize(request: Request) -> Json:
    """Counts a chat body's prompt tokens without running the model."""
    _, call = await _read_chat(request)
    counted = await backends_of(request).llm.count(call)
    return {
        "count": counted.usage.prompt_tokens,
        "max_model_len": counted.max_model_len,
        "tokens": list(counted.token_ids),
        "media": [media_json(report) for report in counted.media],
    }


async def _models(backends: Backends) -> dict[str, Json]:
    states = list((await backends.llm.survey()).values())
    infos = [state for state in states if not isinstance(state, RequestError)]
    if not infos and isinstance(states[0], RequestError):
        raise states[0]
    common = {"object": "model", "created": backends.started, "owned_by": "triptych"}
    return {
        name: {"id": name, **common, "root": info.model.name, "max_model_len": info.max_model_len}
        for info in infos
        for name in info.served_names
    }


@router.get("/v1/models")
async def list_models(request: Request) -> Json:
    return {"object": "list", "data": list((await _models(backends_of(request))).values())}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, request: Request) -> Json:
    if (model := (await _models(backends_of(request))).get(name)) is None:
        raise ModelNotFound(f"The model {quoted(name)} does not exist.", "model")
    return model


@router.get("/health")
async def health(request: Request) -> Response:
    """200 while an LLM service answers. The status is "degraded" if any other service does not."""
    llms: list[Json] = []
    encoders: dict[str, Json] = {}
    for address, state in (await backends_of(request).llm.survey()).items():
        if isinstance(state, RequestError):
            llms.append({"address": address, "serving": False, "problem": state.message})
            continue
        llms.append({"address": address, "serving": True, "problem": None})
        for each in state.encoders:
            encoders[each.address] = {"address": each.address, "serving": each.serving, "problem": each.problem or None}
    answering = any(llm["serving"] for llm in llms)
    whole = all(service["serving"] for service in (*llms, *encoders.values()))
    status = "ok" if whole else "degraded" if answering else "unavailable"
    return JSONResponse({"status": status, "llm": llms, "encoder": list(encoders.values())}, 200 if answering else 503)


@router.get("/ping")
@router.post("/ping", include_in_schema=False)
async def ping() -> Json:
    """200 while the gateway's process lives."""
    return {"status": "ok"}


@router.get("/version")
async def version() -> Json:
    return {"version": VERSION}
