"""A scripted LLM service that transcribes live, and a client of /v1/realtime that checks each event's shape."""

import asyncio
import base64
import contextlib
import json
import uuid
from dataclasses import dataclass, field

import grpc
import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from triptych.v1 import common_pb2, llm_pb2_grpc
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest
from triptych_common.rpc import status
from triptych_common.rpc.server import Server
from triptych_common.rpc.tenants import current_caller
from triptych_common.settings import LlmSettings

LETTER_BYTES = 4800  # 100 ms of PCM at 24 kHz.
TRANSCRIPTION = "conversation.item.input_audio_transcription"
BY_HAND = {"turn_detection": None}

_EVENTS = TypeAdapter(RealtimeServerEvent)
_Response = pb.TranscribeLiveResponse


def spoken(text):
    """Audio that the scripted service hears as that text. A space is a pause, which ends a turn."""
    return b"".join(letter.replace(" ", "\0").encode() * LETTER_BYTES for letter in text)


def _usage(text):
    details = pb.PromptUsage(audio_tokens=1500)
    counts = {"prompt_tokens": 1500, "completion_tokens": len(text), "total_tokens": 1500 + len(text)}
    return pb.Usage(**counts, prompt_tokens_details=details)


@dataclass
class _Turn:
    number: int
    start: int
    options: pb.LiveOptions
    text: str = ""
    num_sent_letters: int = 0


@dataclass
class ScriptedCall:
    """One TranscribeLive call, as the service saw it."""

    tenant: str
    options: list = field(default_factory=list)
    usage_ids: list = field(default_factory=list)
    num_bytes: int = 0
    events: asyncio.Queue = field(default_factory=asyncio.Queue)
    is_open: bool = True


class ScriptedLlm(llm_pb2_grpc.LlmServiceServicer):
    """Hears a letter in each LETTER_BYTES. A capital is sent at once, with what came before it; the rest at the end."""

    def __init__(self, name):
        self.name = name
        self.address = ""
        self.calls = []
        self.refusal = None  # For the next calls.
        self.item_failure = None  # A LiveError, for the next items.
        self.reads, self.answers = asyncio.Event(), asyncio.Event()
        self.reads.set(), self.answers.set()
        self.stop = None  # Drains it.

    def lose_calls(self):
        """Ends them as a broken connection does, with no word from a handler."""
        for call in self.calls:
            call.events.put_nowait(grpc.StatusCode.UNAVAILABLE)

    def end_calls(self, error):
        """Ends them as a handler does. Their status stands for one that a write has hidden."""
        for call in self.calls:
            call.events.put_nowait(_Response(ended=pb.LiveError(code=error.code, message=error.message)))
            call.events.put_nowait(grpc.StatusCode.INTERNAL)

    async def Info(self, request, context):
        context.set_trailing_metadata((("triptych-trusted", "true"),))
        model = common_pb2.ModelIdentity(name=self.name, fingerprint=self.name)
        return pb.LlmServiceInfoResponse(model=model, served_names=[self.name], transcribes=self.name != "chat")

    async def Metrics(self, request, context):
        return pb.LlmServiceMetricsResponse()

    async def TranscribeLive(self, requests, context):
        first = (await anext(requests)).options
        async with status.reporting_errors(context):
            if self.refusal or first.transcription.language == "klingon":
                raise self.refusal or InvalidRequest("No such language.", "language")
        self.calls.append(call := ScriptedCall(current_caller.get().tenant, [first]))
        ended = asyncio.Queue()
        tasks = [asyncio.create_task(each) for each in (self._hear(requests, call, ended), self._answer(call, ended))]
        try:
            yield _Response(accepted=pb.LiveAccepted(model=self.name))
            while event := await call.events.get():
                if isinstance(event, grpc.StatusCode):
                    await context.abort(event)
                yield event
        finally:
            call.is_open = False
            for task in tasks:
                task.cancel()

    async def _hear(self, requests, call, ended):
        say, turn, position, unheard = call.events.put_nowait, None, 0, b""

        def commit(detected):
            nonlocal turn
            end = pb.ItemCommit(end_s=position / 48_000, detected=detected, usage=_usage(""))
            say(_Response(item=turn.number, committed=end))
            ended.put_nowait((turn, position))
            turn = None

        def hear(letter):
            nonlocal turn, position
            position += LETTER_BYTES
            if letter == "\0" and (turn.options if turn else call.options[-1]).HasField("turn_detection"):
                return commit(detected=True) if turn else ended.put_nowait((None, position))
            if not turn:
                call.usage_ids.append(uuid.uuid4().hex)
                turn = _Turn(len(call.usage_ids), position - LETTER_BYTES, call.options[-1])
                start = pb.ItemStart(start_s=turn.start / 48_000, usage_id=call.usage_ids[-1])
                say(_Response(item=turn.number, started=start))
            turn.text += letter.strip("\0")
            return letter.isupper() and say(_partial(turn))

        async for request in requests:
            await self.reads.wait()
            match request.WhichOneof("message"):
                case "audio":
                    call.num_bytes += len(request.audio)
                    unheard += request.audio
                    while len(unheard) >= LETTER_BYTES:
                        hear(chr(unheard[0]))
                        unheard = unheard[LETTER_BYTES:]
                case "options" if request.options.transcription.language == "klingon":
                    say(_Response(refused=pb.LiveError(code="invalid_request", message="No.", param="language")))
                case "options":
                    call.options.append(request.options)
                    say(_Response(accepted=pb.LiveAccepted(model=self.name)))
                case "commit" if turn:
                    commit(detected=False)
                case "commit":
                    say(_Response(refused=pb.LiveError(code="invalid_request", message="There is no audio.")))
                case "clear":
                    say(_Response(item=turn.number if turn else 0, cleared=pb.LiveCleared()))
                    turn = None
        if turn:
            commit(detected=False)
        ended.put_nowait(None)

    async def _answer(self, call, ended):
        say = call.events.put_nowait
        while done := await ended.get():
            turn, position = done
            if turn:
                await self.answers.wait()
                if self.item_failure:
                    say(_Response(item=turn.number, failed=self.item_failure))
                else:
                    say(_partial(turn))
                    transcript = pb.TranscriptEnd(text=turn.text, language="en", usage=_usage(turn.text))
                    say(_Response(item=turn.number, completed=pb.ItemEnd(transcript=transcript)))
            say(_Response(progress=pb.LiveProgress(settled_bytes=position, settled_s=position / 48_000)))
        say(None)


def _partial(turn):
    new, turn.num_sent_letters = turn.text[turn.num_sent_letters :], len(turn.text)
    return _Response(item=turn.number, partial=pb.PartialText(text=new, usage=_usage(turn.text)))


@contextlib.asynccontextmanager
async def scripted_llm(name="scribe"):
    llm = ScriptedLlm(name)
    server = Server(
        LlmSettings(model=name, drain_timeout=60), 0, pb.DESCRIPTOR.services_by_name["LlmService"].full_name
    )
    async with contextlib.AsyncExitStack() as stack:
        port = await stack.enter_async_context(server.listening(llm_pb2_grpc.add_LlmServiceServicer_to_server, llm))
        llm.address, llm.stop = f"127.0.0.1:{port}", stack.aclose
        try:
            yield llm
        finally:
            llm.lose_calls()


class Client:
    """A WebSocket to a gateway. `seen` has every event that has been read."""

    def __init__(self, http, websocket):
        self.http = http
        self.websocket = websocket
        self.seen = []

    async def send(self, kind, **fields):
        await self.websocket.send(json.dumps({"type": kind, **fields}))

    async def append(self, audio, **fields):
        await self.send("input_audio_buffer.append", audio=base64.b64encode(audio).decode(), **fields)

    async def say(self, text, commit=False):
        await self.append(spoken(text))
        if commit:
            await self.send("input_audio_buffer.commit")

    async def update(self, session=None, **audio_input):
        """The answer to a `session.update`."""
        session = {"type": "transcription", "audio": {"input": audio_input}} | (session or {})
        await self.send("session.update", session=session, event_id="update")
        return await self.until("session.updated", "error")

    async def next(self):
        async with asyncio.timeout(60):
            event = json.loads(await self.websocket.recv())
        _EVENTS.validate_python(event, strict=True)
        self.seen.append(event)
        return event

    async def until(self, *kinds):
        """The next event whose type ends in one of those. An error that is not among them fails the test."""
        while not (event := await self.next())["type"].endswith(kinds):
            assert event["type"] != "error", event
        return event

    async def transcript(self):
        return (await self.until("completed"))["transcript"]

    async def ending(self):
        """The code of the last error, and that of the close which must follow it."""
        error = (await self.until("error"))["error"]
        with pytest.raises(ConnectionClosed):
            await self.next()
        return error["code"], self.websocket.close_code

    def story(self):
        """The items' events so far, each as its item's number, the end of its type, and its time or text."""
        fields = ("audio_start_ms", "audio_end_ms", "delta", "transcript")
        return [
            " ".join([event["item_id"].rpartition("_")[2], event["type"].rpartition(".")[2]])
            + "".join(f" {event[name]}" for name in fields if name in event)
            for event in self.seen
            if "item_id" in event
        ]


@contextlib.asynccontextmanager
async def session_with(http, query="intent=transcription", path="/v1/realtime", **options):
    """A Client that has had `session.created`, of the gateway that `http` calls."""
    async with connect(f"ws://127.0.0.1:{http.base_url.port}{path}?{query}", proxy=None, **options) as websocket:
        client = Client(http, websocket)
        assert (await client.next())["type"] == "session.created"
        yield client
