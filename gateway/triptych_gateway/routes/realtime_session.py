"""One open WebSocket of live transcription: it obeys the client's events, and decides when the session ends."""

import asyncio
import contextlib
import json
import logging
import time

from starlette import status
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidApiKey, InvalidRequest, RequestError, Stalled, Unavailable, Unsupported
from triptych_common.rpc.replicas import RETRIABLE
from triptych_gateway.openai.realtime import client_events
from triptych_gateway.openai.realtime.client_events import ClientEvent, parse_event
from triptych_gateway.openai.realtime.server_events import ServerEvents, cleared_event, error_event
from triptych_gateway.openai.realtime.settings import FORMAT_PATH, MODEL_PATH, Settings, locating_errors
from triptych_gateway.openai.types import Json
from triptych_gateway.routes.backends import backends_of
from triptych_gateway.upstream.accounts import note_user
from triptych_gateway.upstream.live.session import LiveSession

logger = logging.getLogger(__name__)

_CHECK_S = 0.25  # How often a quiet session looks for a reason to end.
_CLOSE_CODES = {  # By the HTTP status that a request would have had.
    **dict.fromkeys((401, 408), status.WS_1008_POLICY_VIOLATION),
    **dict.fromkeys((429, 503), status.WS_1013_TRY_AGAIN_LATER),
}


class _Ending(Exception):
    """The session is over, for the reason that the client is to be given."""

    def __init__(self, reason: RequestError, close_code: int | None = None) -> None:
        self.reason = reason
        self.close_code = close_code or _CLOSE_CODES.get(reason.http_status, status.WS_1011_INTERNAL_ERROR)


class RealtimeSession:
    """An accepted WebSocket. The next event is read only once the last is obeyed, which slows a client that is ahead.

    No replica is called before the first event, since that may name the model.
    """

    def __init__(self, websocket: WebSocket, settings: Settings) -> None:
        self._websocket = websocket
        self._settings = settings
        self._backends = backends_of(websocket)
        self._events = ServerEvents()
        self._tasks = asyncio.TaskGroup()
        self._live: LiveSession | None = None
        self._relaying: asyncio.Task[None] | None = None
        self._live_cleanup: contextlib.ExitStack = websocket.state.cleanup.enter_context(contextlib.ExitStack())
        self._active_at = time.monotonic()  # Of the client's last event, or an item's.
        self._turn_deadline: float | None = None  # Once the gateway is stopping: when a speaker is cut short.

    async def serve(self) -> None:
        """Returns when the WebSocket is closed."""
        ending = None
        try:
            async with self._tasks:
                await self._send(self._events.session("created", self._settings))
                ending = await self._listen()
                if self._live:
                    self._live.finish()
        except* _Ending as endings:
            ending = next(each for each in endings.exceptions if isinstance(each, _Ending))
        except* WebSocketDisconnect:
            ending = None
        except* Exception:
            logger.exception("a session failed")
            ending = _Ending(RequestError("Internal error; the gateway's log has the cause."))
        if ending:
            with contextlib.suppress(WebSocketDisconnect):
                await self._send(error_event(ending.reason))
                await self._websocket.close(ending.close_code, ending.reason.code)

    async def _listen(self) -> _Ending:
        """Obeys events until there is a reason to take no more."""
        while not (ending := self._reason_to_end()):
            try:
                async with asyncio.timeout(_CHECK_S):
                    message = await self._websocket.receive()
            except TimeoutError:
                continue
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            await self._obey(message.pop("text", None))
            self._active_at = time.monotonic()
        return ending

    def _reason_to_end(self) -> _Ending | None:
        state, settings, now = self._websocket.state, self._backends.settings, time.monotonic()
        if not state.has_key():
            return _Ending(InvalidApiKey("The session's API key has been revoked."))
        is_waiting = self._live and self._live.owes_transcript
        if not is_waiting and now - max(self._active_at, state.pinged_at) > settings.client_timeout:
            return _Ending(Stalled(f"No event or ping came for {settings.client_timeout:g} s (--client-timeout)."))
        if state.must_end:
            self._turn_deadline = self._turn_deadline or now + settings.drain_timeout / 2
            if not (self._live and self._live.is_in_turn and now < self._turn_deadline):
                message = "The gateway is shutting down. Connect again, and send the audio after the last item."
                return _Ending(Unavailable(message), status.WS_1012_SERVICE_RESTART)
        return None

    async def _obey(self, text: str | None) -> None:
        """A bad event gets an error, and the session goes on."""
        event = ClientEvent()
        try:
            event = parse_event(text)
            del text  # It may be large, and the wait for a replica long.
            match event.type:
                case client_events.APPEND:
                    live = await self._connected()
                    live.append(event.take_audio())
                    await live.flush()
                case client_events.COMMIT:
                    await self._commit(event)
                case client_events.CLEAR:
                    await (await self._connected()).clear()
                    await self._send(cleared_event())
                case client_events.UPDATE:
                    await self._update(self._settings.updated(event.update()))
                    await self._send(self._events.session("updated", self._settings))
                case _:
                    raise event.unsupported()
        except RequestError as error:
            await self._send(error_event(error, event.event_id))
            await asyncio.sleep(0)  # One read may hold thousands of such events, and none of them waits for anything.

    async def _commit(self, event: ClientEvent) -> None:
        live = await self._connected()
        try:
            await live.commit()
        except InvalidRequest as error:
            await self._send(error_event(error, event.event_id, "input_audio_buffer_commit_empty"))

    async def _update(self, settings: Settings) -> None:
        old, new = self._settings.audio.input, settings.audio.input
        changes_model = new.transcription.model not in ("", old.transcription.model)
        if self._live and not (changes_model or new.format != old.format):
            with locating_errors():
                await self._live.configure(settings.options(self._websocket.state.id))
            self._settings = settings.with_model(self._live.model)
        elif self._live and self._live.has_audio:
            path = MODEL_PATH if changes_model else FORMAT_PATH
            raise Unsupported(f"`{path}` cannot change once there is audio; open another session.", path)
        else:
            await self._connect(settings)

    async def _connected(self) -> LiveSession:
        return self._live or await self._connect(self._settings)

    async def _connect(self, settings: Settings) -> LiveSession:
        """Starts a transcription with these settings. If they are accepted, it replaces any earlier one."""
        options = settings.options(self._websocket.state.id)
        note_user(options.transcription.user)
        with contextlib.ExitStack() as cleanup, locating_errors():
            try:
                live = self._backends.llm.transcribe_live(options, cleanup, self._websocket.state.hold_bytes)
                await live.connect()
            except RETRIABLE as error:
                raise _Ending(error) from None
            if self._relaying:
                self._relaying.cancel()
            self._live_cleanup.close()
            self._live_cleanup.push(cleanup.pop_all())
        self._live, self._settings = live, settings.with_model(live.model)
        self._relaying = self._tasks.create_task(self._relay(live))
        return live

    async def _relay(self, live: LiveSession) -> None:
        try:
            await live.run(self._send_item_event)
        except RequestError as error:
            raise _Ending(error) from None

    async def _send_item_event(self, response: pb.TranscribeLiveResponse) -> None:
        self._active_at = time.monotonic()
        for event in self._events.of_item(response, self._settings):
            await self._send(event)

    async def _send(self, event: Json) -> None:
        if self._websocket.application_state is WebSocketState.DISCONNECTED:  # The other task has just found that.
            raise WebSocketDisconnect
        await self._websocket.send_text(json.dumps(event, separators=(",", ":")))
