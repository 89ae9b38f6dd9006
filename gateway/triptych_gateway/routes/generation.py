"""The routes that generate text: chat completions, text completions and Responses."""

import functools
import time
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from triptych.v1 import llm_pb2
from triptych_common.tasks import in_turns
from triptych_gateway.openai.chat.reply import ChatReply
from triptych_gateway.openai.chat.schema import ChatRequest
from triptych_gateway.openai.choices.reply import ChoicesReply
from triptych_gateway.openai.completions.reply import CompletionReply
from triptych_gateway.openai.completions.schema import CompletionRequest
from triptych_gateway.openai.completions.translate import completion_requests
from triptych_gateway.openai.json_text import json_response
from triptych_gateway.openai.responses.reply import ResponsesReply
from triptych_gateway.openai.responses.schema import ResponsesRequest
from triptych_gateway.openai.schema import GenerationRequest
from triptych_gateway.openai.sse import event_stream
from triptych_gateway.openai.types import GenerateStream
from triptych_gateway.routes.backends import backends_of
from triptych_gateway.routes.bodies import computed, locating_errors, parse_body, translate_chat, translate_response
from triptych_gateway.upstream.accounts import note_user

Body = TypeVar("Body", bound=GenerationRequest)

router = APIRouter()


async def _parse(request: Request, kind: type[Body]) -> Body:
    """The caller's X-Request-Id comes before a `request_id` in the body."""
    body = await parse_body(request, kind)
    note_user(body.end_user)
    if request.headers.get("x-request-id") == request.state.id:
        body.request_id = None
    return body


async def _generate(request: Request, body: GenerationRequest, call: llm_pb2.GenerateRequest) -> GenerateStream:
    return await backends_of(request).llm.generate(call, request.state.cleanup, streamed=bool(body.stream))


async def _respond(body: GenerationRequest, reply: ChoicesReply | ResponsesReply) -> Response:
    return event_stream(reply.chunks()) if body.stream else json_response(await reply.whole())


def _ms_since(started: float) -> float:
    return (time.perf_counter() - started) * 1e3


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, whole or as server-sent events."""
    started = time.perf_counter()
    body = await _parse(request, ChatRequest)
    with locating_errors(body):
        call = await translate_chat(request, body)
        fetch_ms = _ms_since(started)
        stream = await _generate(request, body, call)
        return await _respond(body, ChatReply(body, stream, fetch_ms))


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    """Continues one or several prompts, with no chat template."""
    started = time.perf_counter()
    body = await _parse(request, CompletionRequest)
    with locating_errors(body):
        calls = await computed(request, completion_requests, body, request.state.id)
        fetch_ms = _ms_since(started)
        streams = await in_turns((functools.partial(_generate, request, body, call) for call in calls), len(calls))
        return await _respond(body, CompletionReply(body, streams, fetch_ms))


@router.post("/v1/responses")
async def responses(request: Request) -> Response:
    """Answers in the Responses format, and stores nothing."""
    started = time.perf_counter()
    body = await _parse(request, ResponsesRequest)
    with locating_errors(body):
        call = await translate_response(request, body)
        fetch_ms = _ms_since(started)
        stream = await _generate(request, body, call)
        return await _respond(body, ResponsesReply(body, stream, fetch_ms))
