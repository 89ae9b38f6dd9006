"""The routes that transcribe and translate speech."""

import time

from fastapi import APIRouter, Request, Response

from triptych_gateway.openai.audio.form import parse_form
from triptych_gateway.openai.audio.reply import TranscriptReply
from triptych_gateway.openai.sse import event_stream
from triptych_gateway.routes.backends import backends_of
from triptych_gateway.routes.bodies import take_body
from triptych_gateway.upstream.accounts import note_user

router = APIRouter()


@router.post("/v1/audio/transcriptions")
async def transcriptions(request: Request) -> Response:
    """Transcribes speech in its own language."""
    return await _transcribe(request, translate=False)


@router.post("/v1/audio/translations")
async def translations(request: Request) -> Response:
    """Translates speech into English text."""
    return await _transcribe(request, translate=True)


async def _transcribe(request: Request, translate: bool) -> Response:
    started = time.perf_counter()
    form = await parse_form(request.headers, take_body(request))
    options = form.options(translate, request.state.id)
    note_user(options.user)
    fetch_ms = (time.perf_counter() - started) * 1e3
    llm = backends_of(request).llm
    accepted, events = await llm.transcribe(options, form.file, request.state.cleanup, form.stream)
    reply = TranscriptReply(form, translate, accepted, events, fetch_ms)
    return event_stream(reply.chunks()) if form.stream else await reply.whole()
