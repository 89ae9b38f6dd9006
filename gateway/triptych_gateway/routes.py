"""The routes that generate and count."""

import asyncio
import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from triptych.v1 import llm_pb2
from triptych_gateway.backends import backends_of, take_body
from triptych_gateway.fetching import Allowance
from triptych_gateway.replies import ChatReply, Json, event_stream, media_json
from triptych_gateway.requests import generate_request
from triptych_gateway.schema import Body, ChatRequest, DetokenizeRequest, TokenizeRequest, json_body, parse

router = APIRouter()

_INLINE_PARSE_BYTES = 1 << 20


async def _parsed(request: Request, kind: type[Body]) -> Body:
    body = take_body(request)
    return parse(kind, body) if len(body) < _INLINE_PARSE_BYTES else await asyncio.to_thread(parse, kind, body)


async def _translated(request: Request, chat: ChatRequest) -> llm_pb2.GenerateRequest:
    backends, started = backends_of(request), time.perf_counter()
    allowance = Allowance(backends.settings.max_request_size, request.state.hold_bytes)
    call = await generate_request(chat, request.state.id, backends.fetcher, allowance)
    backends.tracer.stage("fetch", started, time.perf_counter())
    return call


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatRequest))
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, whole or as server-sent events."""
    started = time.perf_counter()
    call = await _translated(request, chat := await _parsed(request, ChatRequest))
    fetch_ms = (time.perf_counter() - started) * 1e3
    reply = ChatReply(*await backends_of(request).llm.generate(call, request.state.cleanup), fetch_ms)
    include_usage = bool(chat.stream_options and chat.stream_options.include_usage)
    return event_stream(reply.chunks(include_usage)) if chat.stream else JSONResponse(await reply.whole())


@router.post("/tokenize", openapi_extra=json_body(TokenizeRequest))
async def tokenize(request: Request) -> Json:
    """Counts the prompt tokens of a chat body, or of a `prompt`, without running the model."""
    call = await _translated(request, wanted := await _parsed(request, TokenizeRequest))
    if wanted.prompt is not None:
        call.prompt.text = wanted.prompt
    counted = await backends_of(request).llm.ask("CountTokens", llm_pb2.CountTokensRequest(request=call))
    return {
        "count": counted.usage.prompt_tokens,
        "max_model_len": counted.max_model_len,
        "tokens": list(counted.token_ids),
        "media": [media_json(report) for report in counted.media],
    }


@router.post("/detokenize", openapi_extra=json_body(DetokenizeRequest))
async def detokenize(request: Request) -> Json:
    """Spells out tokens, control tokens included."""
    wanted = await _parsed(request, DetokenizeRequest)
    call = llm_pb2.DetokenizeRequest(model=wanted.model or "", token_ids=wanted.tokens)
    return {"prompt": (await backends_of(request).llm.ask("Detokenize", call)).text}
