"""The steps that routes share in handling a body: parsing it, translating it, and locating its errors."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar, TypeVarTuple

from fastapi import Request

from triptych.v1 import llm_pb2
from triptych_common.errors import ContextLengthExceeded, RequestError
from triptych_common.lanes import SizeLanes
from triptych_gateway.media.fetcher import MediaAllowance
from triptych_gateway.openai.chat.media import fetch_media
from triptych_gateway.openai.chat.schema import ChatRequest
from triptych_gateway.openai.chat.translate import chat_request
from triptych_gateway.openai.parsing import Body, parse
from triptych_gateway.openai.responses.schema import ResponsesRequest
from triptych_gateway.openai.schema import GenerationRequest
from triptych_gateway.routes.backends import backends_of

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_INLINE_VALUES = 2000
_BYTES_PER_VALUE = 512  # A string of this length takes about as long as a value of its own.

_lanes = SizeLanes(2 * _INLINE_VALUES)


def take_body(request: Request) -> bytes:
    """Returns the raw body and removes it from the request, so that its memory is freed once it is parsed."""
    body, request.state.body = request.state.body, b""
    return body


async def parse_body(request: Request, kind: type[Body]) -> Body:
    """Parses the JSON body as `kind`, and notes for `computed` how much work it is."""
    body = take_body(request)
    request.state.num_values = max(len(body) // _BYTES_PER_VALUE, body.count(b","))
    return await computed(request, parse, kind, body)


async def computed(request: Request, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """The result of work that grows with the parsed body. For a large body it runs on a thread, off the event loop."""
    if request.state.num_values <= _INLINE_VALUES:
        return work(*arguments)
    return await _lanes.run(request.state.num_values, lambda: work(*arguments))


async def translate_chat(request: Request, chat: ChatRequest) -> llm_pb2.GenerateRequest:
    """Builds the GenerateRequest for a chat body, fetching its media within the request's limits."""
    started = time.perf_counter()
    backends = backends_of(request)
    allowance = MediaAllowance(backends.settings.max_request_size, request.state.hold_bytes)
    call, sources = await computed(request, chat_request, chat, request.state.id)
    await fetch_media(sources, backends.fetcher, allowance)
    backends.tracer.stage("fetch", started, time.perf_counter())
    return call


async def translate_response(request: Request, body: ResponsesRequest) -> llm_pb2.GenerateRequest:
    """The same for a Responses body. Its `truncation` cuts only an input that would be refused as too long."""
    call = await translate_chat(request, await computed(request, body.as_chat))
    if body.truncation == "auto" and body.truncate_prompt_tokens is None:
        try:
            await backends_of(request).llm.ask("CountTokens", llm_pb2.CountTokensRequest(request=call))
        except ContextLengthExceeded:
            call.truncate_prompt_tokens = -1
    return call


@contextlib.contextmanager
def locating_errors(body: GenerationRequest) -> Iterator[None]:
    """Rewrites the `param` of an error in the block from the GenerateRequest's path to the JSON body's."""
    try:
        yield
    except RequestError as error:
        if not error.param:
            raise
        param = body.locate(error.param)
        message = error.message
        if message.startswith(error.param):
            message = param + message.removeprefix(error.param)
        raise type(error)(message, param) from None
