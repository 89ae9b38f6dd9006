"""The routes that generate and count."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from triptych.v1 import llm_pb2
from triptych_common.errors import RequestError
from triptych_common.tasks import in_turns
from triptych_gateway.media.fetcher import Allowance
from triptych_gateway.openai.chat.schema import ChatRequest, TokenizeRequest
from triptych_gateway.openai.chat.translate import chat_request, completion_requests
from triptych_gateway.openai.choices.reply import ChatReply, ChoicesReply, CompletionReply
from triptych_gateway.openai.choices.schema import CompletionRequest
from triptych_gateway.openai.reports import Answer, Json, event_stream, media_json
from triptych_gateway.openai.responses.reply import ResponsesReply
from triptych_gateway.openai.responses.schema import ResponsesRequest
from triptych_gateway.openai.schema import Body, DetokenizeRequest, Generation, json_body, parse
from triptych_gateway.routes.backends import backends_of, take_body

router = APIRouter()

_INLINE_PARSE_BYTES = 1 << 20


async def _parsed(request: Request, kind: type[Body]) -> Body:
    body = take_body(request)
    return parse(kind, body) if len(body) < _INLINE_PARSE_BYTES else await asyncio.to_thread(parse, kind, body)


async def _translated(request: Request, chat: ChatRequest) -> llm_pb2.GenerateRequest:
    backends, started = backends_of(request), time.perf_counter()
    allowance = Allowance(backends.settings.max_request_size, request.state.hold_bytes)
    call = await chat_request(chat, request.state.id, backends.fetcher, allowance)
    backends.tracer.stage("fetch", started, time.perf_counter())
    return call


@contextlib.contextmanager
def _located(body: Generation) -> Iterator[None]:
    """Errors name their place as the caller's body does."""
    try:
        yield
    except RequestError as error:
        if not error.param:
            raise
        param, rest = body.locate(error.param), error.message.removeprefix(error.param)
        raise type(error)(error.message if rest == error.message else param + rest, param) from None


async def _generate(request: Request, body: Generation, call: llm_pb2.GenerateRequest) -> Answer:
    return await backends_of(request).llm.generate(call, request.state.cleanup, streamed=bool(body.stream))


async def _count(request: Request, call: llm_pb2.GenerateRequest) -> llm_pb2.CountTokensResponse:
    return await backends_of(request).llm.ask("CountTokens", llm_pb2.CountTokensRequest(request=call))


async def _respond(body: Generation, reply: ChoicesReply | ResponsesReply) -> Response:
    return event_stream(reply.chunks()) if body.stream else JSONResponse(await reply.whole())


def _ms_since(started: float) -> float:
    return (time.perf_counter() - started) * 1e3


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatRequest))
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, whole or as server-sent events."""
    started = time.perf_counter()
    with _located(chat := await _parsed(request, ChatRequest)):
        call, fetch_ms = await _translated(request, chat), _ms_since(started)
        return await _respond(chat, ChatReply(chat, await _generate(request, chat, call), fetch_ms))


@router.post("/v1/completions", openapi_extra=json_body(CompletionRequest))
async def completions(request: Request) -> Response:
    """Continues one or several prompts, with no chat template."""
    started = time.perf_counter()
    with _located(body := await _parsed(request, CompletionRequest)):
        calls, fetch_ms = completion_requests(body, request.state.id), _ms_since(started)
        answers = await in_turns((functools.partial(_generate, request, body, call) for call in calls), len(calls))
        return await _respond(body, CompletionReply(body, answers, fetch_ms))


@router.post("/v1/responses", openapi_extra=json_body(ResponsesRequest))
async def responses(request: Request) -> Response:
    """Answers in the Responses format, and stores nothing."""
    started = time.perf_counter()
    with _located(body := await _parsed(request, ResponsesRequest)):
        call, fetch_ms = await _translated(request, body.as_chat()), _ms_since(started)
        return await _respond(body, ResponsesReply(body, await _generate(request, body, call), fetch_ms))


@router.post("/v1/responses/input_tokens", openapi_extra=json_body(ResponsesRequest))
async def input_tokens(request: Request) -> Json:
    """Counts the input tokens of a Responses body, without running the model."""
    with _located(body := await _parsed(request, ResponsesRequest)):
        counted = await _count(request, await _translated(request, body.as_chat()))
    return {"object": "response.input_tokens", "input_tokens": counted.usage.prompt_tokens}


@router.post("/tokenize", openapi_extra=json_body(TokenizeRequest))
async def tokenize(request: Request) -> Json:
    """Counts the prompt tokens of a chat body, or of a `prompt`, without running the model."""
    with _located(wanted := await _parsed(request, TokenizeRequest)):
        call = await _translated(request, wanted)
        if wanted.prompt is not None:
            call.prompt.text = wanted.prompt
        counted = await _count(request, call)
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
