"""The TranscribeLive call."""

import asyncio
import contextlib
import dataclasses
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest, RequestError, Stalled, Unavailable
from triptych_common.rpc import status
from triptych_common.rpc.tenants import current_caller
from triptych_common.settings import LlmSettings
from triptych_common.telemetry.usage import Attempt
from triptych_common.telemetry.usage_log import UsageLog
from triptych_llm.api import translate
from triptych_llm.api.admission import AdmissionController, HoldBytes
from triptych_llm.api.names import ServedNames, Target
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.serving.live.host import Host
from triptych_llm.serving.live.meter import ItemLimits, Meter
from triptych_llm.serving.live.options import LiveOptions
from triptych_llm.serving.live.session import LiveSession
from triptych_llm.serving.served_model import ServedModel
from triptych_llm.serving.speech.chat.transcriber import ChatTranscriber
from triptych_llm.serving.speech.whisper.transcriber import Transcriber
from triptych_llm.telemetry.request_stats import RequestStats

_LOADED_SHARE = 1 / 16  # Of the engine's places. Beyond it, an early pass would slow answers that are waited for.
_MOST_DRAIN_WAIT_S = 5.0  # For a speaker to pause.
_LAST_SILENCE_S = 0.5  # After `ended`, a caller that sends nothing for so long is not in the middle of a write.


@dataclass(frozen=True)
class LiveService:
    """What the live calls of a service share."""

    settings: LlmSettings
    names: ServedNames
    models: Sequence[ServedModel]  # By adapter number.
    transcriber: Callable[[Target], Transcriber | ChatTranscriber]  # It raises Unsupported.
    engine: AsyncEngine
    encoders: EncoderClient
    admission: AdmissionController
    usage_log: UsageLog
    stopping: asyncio.Event

    def is_loaded(self) -> bool:
        load = self.engine.load()
        return bool(load.num_waiting) or load.num_running >= _LOADED_SHARE * self.engine.config.num_places

    def item_limits(self) -> ItemLimits:
        """No encoder sees a long item whole, so this service holds it to the encoders' limit."""
        durations_s = (each.info.max_media_duration_s for each in self.encoders.replicas.all if each.info)
        return ItemLimits(self.settings.max_request_size, min(filter(None, durations_s), default=math.inf))


class LiveCall:
    """One call. However its input ends, the items that have begun are answered before the call is."""

    def __init__(
        self, service: LiveService, messages: AsyncIterator[pb.TranscribeLiveRequest], context: status.Context
    ) -> None:
        self._service = service
        self._messages = status.Messages(messages)
        self._context = context
        self._is_writing = False  # It stays true after a write that timed out, which no other can follow.

    async def serve(self) -> None:
        """The cause of an error is sent as an event too, since a caller that is writing may not see the status."""
        with contextlib.closing(self._messages):
            async with status.heard_out(self._messages, _LAST_SILENCE_S):
                try:
                    await self._serve()
                except RequestError as error:
                    if not self._is_writing:
                        await self._write(pb.TranscribeLiveResponse(ended=translate.write_live_error(error)))
                    raise

    async def _serve(self) -> None:
        service = self._service
        first = await self._read()
        if not (first and first.HasField("options")):
            raise InvalidRequest("A stream starts with `options`.")
        asked = first.options.transcription
        attempt = translate.read_attempt("Transcribe", asked, current_caller.get())
        with service.admission.open_call("TranscribeLive", self._context, attempt.request_id) as hold_bytes:
            with service.admission.recording_refusal(attempt, service.names.charged_for(asked.model)):
                target = service.names.find(asked.model)
                host = self._host(attempt, target, hold_bytes)
                options = await self._read_options(first.options, target, host)
            with _first_error():
                async with asyncio.TaskGroup() as tasks:
                    session = LiveSession(host, tasks, *options)
                    listening = tasks.create_task(self._listen(session, target, host))
                    while event := await session.next_event():
                        await self._write(translate.write_live_event(*event, attempt.request_id, target.name))
            if error := listening.result():
                raise error

    def _host(self, attempt: Attempt, target: Target, hold_bytes: HoldBytes) -> Host:
        service = self._service
        transcriber = service.transcriber(target)

        @contextlib.contextmanager
        def admit(usage_id: str, user: str) -> Iterator[RequestStats]:
            of_item = dataclasses.replace(attempt, usage_id=usage_id, number=1, user=user)
            with service.admission.admit(of_item, target, self._context) as (stats, _):
                yield stats

        return Host(
            lambda request: transcriber.transcribe(request, service.admission.pass_stats(attempt, target)),
            service.is_loaded,
            admit,
            service.usage_log.written,
            hold_bytes,
        )

    async def _read_options(self, message: pb.LiveOptions, target: Target, host: Host) -> tuple[LiveOptions, Meter]:
        service = self._service
        if (name := message.transcription.model) and service.names.find(name) != target:
            raise InvalidRequest(f"A session keeps its model, which is {target.name}.", "model")
        options = translate.read_live_options(message, target.lora, current_caller.get().tenant)
        await asyncio.to_thread(options.format.load)
        model = service.models[target.lora.number]
        return options, await Meter.of(model, options, host.transcribe, service.item_limits)

    async def _listen(self, session: LiveSession, target: Target, host: Host) -> RequestError | None:
        """Feeds the session until its input ends, and closes it. Gives the error that ended the input, if any."""
        try:
            with _first_error():
                async with asyncio.TaskGroup() as tasks:
                    draining = tasks.create_task(self._drain(session))
                    while message := await self._read():
                        await self._take(message, session, target, host)
                        await session.until_room()
                    draining.cancel()
        except RequestError as error:
            session.close()
            return error
        session.end_audio()
        session.close()
        return None

    async def _take(self, message: pb.TranscribeLiveRequest, session: LiveSession, target: Target, host: Host) -> None:
        match message.WhichOneof("message"):
            case "audio":
                await session.append(message.audio)
            case "commit":
                session.commit()
            case "clear":
                session.clear()
            case "options":
                try:
                    session.configure(*await self._read_options(message.options, target, host))
                except RequestError as error:
                    session.refuse(error)
            case _:
                session.refuse(InvalidRequest("A message must have `options`, `audio`, `commit` or `clear`."))

    async def _drain(self, session: LiveSession) -> None:
        """Raises Unavailable at the speaker's first pause after the service has begun to stop."""
        await self._service.stopping.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(_MOST_DRAIN_WAIT_S, self._service.settings.drain_timeout / 3)):
                await session.until_pause()
        raise Unavailable("The LLM service is stopping. Send the audio that is not settled to another.")

    async def _read(self) -> pb.TranscribeLiveRequest | None:
        async with self._patience("sent"):
            return await anext(self._messages, None)

    async def _write(self, response: pb.TranscribeLiveResponse) -> None:
        self._is_writing = True
        async with self._patience("read"):
            await self._context.write(response)
        self._is_writing = False

    @contextlib.asynccontextmanager
    async def _patience(self, verb: str) -> AsyncIterator[None]:
        timeout_s = self._service.settings.live_idle_timeout
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except TimeoutError:
            raise Stalled(f"The caller has {verb} nothing for {timeout_s:g} s (--live-idle-timeout).") from None


@contextlib.contextmanager
def _first_error() -> Iterator[None]:
    """Raises a task group's first error in place of the group."""
    try:
        yield
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
