"""The LlmService protocol."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import NamedTuple

from transformers import AutoConfig

from triptych.v1 import llm_pb2 as pb
from triptych_common import VERSION
from triptych_common.errors import InvalidRequest, TooLarge, Unsupported
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of
from triptych_common.rpc import status, trust, wire
from triptych_common.rpc.tenants import current_caller
from triptych_common.settings import LlmSettings
from triptych_common.telemetry import streams
from triptych_common.telemetry.tracing import Tracer
from triptych_common.telemetry.usage_log import UsageLog
from triptych_llm.api import translate
from triptych_llm.api.admission import AdmissionController, HoldBytes
from triptych_llm.api.live import LiveCall, LiveService
from triptych_llm.api.media_store import MediaStore
from triptych_llm.api.names import ServedNames, Target
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.request import Request, require
from triptych_llm.serving.capacity.experts import ExpertChoice
from triptych_llm.serving.capacity.forecast import Forecaster
from triptych_llm.serving.chat import ChatService, Finished
from triptych_llm.serving.served_model import ChatConfig, ServedModel
from triptych_llm.serving.speech.chat.transcriber import ChatTranscriber
from triptych_llm.serving.speech.events import Transcript
from triptych_llm.serving.speech.whisper.transcriber import Transcriber
from triptych_llm.telemetry.metrics import LlmMetrics

_METRICS_TIMEOUT_S = 1.0


class _Services(NamedTuple):
    """What answers the calls for a model or an adapter. It has at least one of them."""

    chat: ChatService | None
    transcriber: Transcriber | ChatTranscriber | None


class LlmServicer:
    """The handlers of LlmService's calls. Each translates its messages, and leaves the work to `serving`."""

    def __init__(
        self,
        settings: LlmSettings,
        checkpoint: Checkpoint,
        model: ServedModel,
        engine: AsyncEngine,
        encoders: EncoderClient,
        tracer: Tracer,
        stopping: asyncio.Event,
    ) -> None:
        self._settings = settings
        self._model = model
        self._engine = engine
        self._encoders = encoders
        self._names = ServedNames(settings, checkpoint, list(model.adapted))
        self._named_media = MediaStore(settings.media_cache_memory, settings.max_request_size)
        self._identity = self._names.info()
        adapter_names = {target.adapter_name for target in self._names.targets.values()}
        self.metrics = LlmMetrics(self._names.default.name, sorted(adapter_names))
        self._usage_log = UsageLog(streams.usage_writer, self.metrics)
        self._admission = AdmissionController(settings, engine, self._usage_log, self.metrics, tracer)
        self.metrics.gauge(
            "encoder_replicas_serving", "Encoders that answer.", lambda: len(encoders.replicas.serving())
        )
        experts = ExpertChoice.of(checkpoint.parsed_config(AutoConfig.for_model).get_text_config())
        self._forecaster = Forecaster(model, engine, encoders, experts)
        self._models = [model, *model.adapted.values()]  # Like the services, by adapter number.
        by_task = {id(each.task): each for each in self._models}  # Those with the same files share a service.
        transcription = family_of(checkpoint).transcription
        services = {task: _services_for(each, transcription, engine, encoders) for task, each in by_task.items()}
        self._services = [services[id(each.task)] for each in self._models]
        self._live = LiveService(
            settings, self._names, self._models, self._transcriber,
            engine, encoders, self._admission, self._usage_log, stopping,
        )  # fmt: skip

    async def Generate(self, message: pb.GenerateRequest, context: status.Context) -> None:
        async with status.reporting_errors(context):
            attempt = translate.read_attempt("Generate", message, current_caller.get())
            with self._admission.admit(attempt, self._names.charged_for(message.model), context) as (stats, hold_bytes):
                target = self._names.find(message.model)
                chat = self._chat(target)
                request = await self._read_request(message, chat, target)
                hold_bytes(request.size_bytes)
                writer = translate.EventWriter(stats.request_id, target.name, message.continuous_usage)
                async with contextlib.aclosing(chat.generate(request, stats)) as events:
                    async for event in events:
                        if isinstance(event, Finished):
                            await self._usage_log.written()
                        await context.write(writer.write(event))

    async def Transcribe(self, messages: AsyncIterator[pb.TranscribeRequest], context: status.Context) -> None:
        async with status.reporting_errors(context), status.heard_out(messages):
            if not (first := await anext(messages, pb.TranscribeRequest())).HasField("options"):
                raise InvalidRequest("A stream starts with `options`.")
            attempt = translate.read_attempt("Transcribe", first.options, current_caller.get())
            model = first.options.model
            with self._admission.admit(attempt, self._names.charged_for(model), context) as (stats, hold_bytes):
                target = self._names.find(model)
                transcriber = self._transcriber(target)
                data = await self._receive_file(messages, hold_bytes)
                request = translate.read_speech_request(first.options, data, target.lora, attempt.tenant)
                async with contextlib.aclosing(transcriber.transcribe(request, stats)) as events:
                    async for event in events:
                        if isinstance(event, Transcript):
                            await self._usage_log.written()
                        await context.write(translate.write_speech_event(event, stats.request_id, target.name))

    async def TranscribeLive(self, messages: AsyncIterator[pb.TranscribeLiveRequest], context: status.Context) -> None:
        async with status.reporting_errors(context):
            await LiveCall(self._live, messages, context).serve()

    async def CountTokens(self, message: pb.CountTokensRequest, context: status.Context) -> pb.CountTokensResponse:
        async with status.reporting_errors(context):
            request_id = translate.read_request_id(message.request.request_id)
            with self._admission.open_call("CountTokens", context, request_id) as hold_bytes:
                target = self._names.find(message.request.model)
                chat = self._chat(target)
                request = await self._read_request(message.request, chat, target)
                hold_bytes(request.size_bytes)
                prompt, reports = await chat.count(request, request_id)
                token_strs = []
                if message.return_token_strs:
                    tokenizer = self._models[target.lora.number].tokenizer
                    token_strs = await asyncio.to_thread(tokenizer.vocabulary_entries, prompt.token_ids)
            return pb.CountTokensResponse(
                usage=translate.write_usage(prompt.usage()),
                media=map(translate.write_media, reports),
                token_ids=prompt.token_ids,
                token_strs=token_strs,
                max_model_len=self._model.limits.max_model_len,
            )

    async def Detokenize(self, message: pb.DetokenizeRequest, context: status.Context) -> pb.DetokenizeResponse:
        async with status.reporting_errors(context):
            model = self._models[self._names.find(message.model).lora.number]
            task = model.task
            tokenizer = model.tokenizer
            most = self._model.limits.max_model_len
            require(len(message.token_ids) <= most, "tokens", f"at most the context's {most}")
            size = max(tokenizer.size, task.vocab_size if isinstance(task, ChatConfig) else 0)
            require(max(message.token_ids, default=0) < size, "tokens", f"below {size}")
            return pb.DetokenizeResponse(text=await asyncio.to_thread(tokenizer.spell, message.token_ids))

    async def Capacity(self, message: pb.CapacityRequest, context: status.Context) -> pb.CapacityResponse:
        async with status.reporting_errors(context):
            self._names.find(message.model)
            forecast = await self._forecaster.forecast(translate.read_workload(message), message.concurrency)
            return translate.write_forecast(forecast, self._model.limits.kv_tokens, self._settings.max_num_queued_reqs)

    async def Metrics(
        self, message: pb.LlmServiceMetricsRequest, context: status.Context
    ) -> pb.LlmServiceMetricsResponse:
        encoders = await self._encoders.metrics(_METRICS_TIMEOUT_S)
        return pb.LlmServiceMetricsResponse(text=self.metrics.text(), encoders=encoders)

    async def Info(self, message: pb.LlmServiceInfoRequest, context: status.Context) -> pb.LlmServiceInfoResponse:
        context.set_trailing_metadata(trust.info_trailers())
        encoders = await self._encoders.statuses()
        processor = self._model.processor
        load = self._engine.load()
        cache = self._engine.config.cache
        return pb.LlmServiceInfoResponse(
            model=self._identity.model,
            served_names=self._identity.served_names,
            adapters=self._identity.adapters,
            modalities=[wire.MODALITIES[modality] for modality in (processor.modalities if processor else ())],
            max_model_len=self._model.limits.max_model_len,
            max_request_bytes=self._settings.max_request_size,
            kv_cache=pb.KvCacheState(
                block_size=cache.block_size,
                total_blocks=cache.total_blocks,
                free_blocks=load.num_free_blocks,
                total_states=cache.total_states,
                max_running_states=cache.max_stateful_sequences,
            ),
            running_requests=load.num_running,
            waiting_requests=load.num_waiting,
            encoders=[pb.EncoderState(**each._asdict(), serving=not each.problem) for each in encoders],
            version=VERSION,
            transcribes=self._services[0].transcriber is not None,
            also_generates=all(self._services[0]),
            usage_log=pb.UsageLogState(**self._usage_log.state()._asdict()),
        )

    async def _read_request(self, message: pb.GenerateRequest, chat: ChatService, target: Target) -> Request:
        tenant = current_caller.get().tenant
        read = functools.partial(translate.read_request, message, chat.default_sampling, target.lora, tenant)
        return self._named_media.complete(await chat.lanes.read(read) if translate.has_many_parts(message) else read())

    async def _receive_file(self, messages: AsyncIterator[pb.TranscribeRequest], hold_bytes: HoldBytes) -> bytes:
        data = bytearray()
        most = self._settings.max_request_size
        async for message in messages:
            if not message.HasField("data"):
                raise InvalidRequest("After `options`, a stream takes only `data`.")
            if len(data) + len(piece := message.data) > most:
                raise TooLarge(f"The file is over {most:,} bytes (--max-request-size).", "file")
            hold_bytes(len(piece))
            data += piece
        return bytes(data)

    def _chat(self, target: Target) -> ChatService:
        if not (service := self._services[target.lora.number].chat):
            raise Unsupported("This model takes only audio, at /v1/audio/transcriptions or Transcribe.", "model")
        return service

    def _transcriber(self, target: Target) -> Transcriber | ChatTranscriber:
        if not (service := self._services[target.lora.number].transcriber):
            takes = ", ".join(("text", *(self._model.processor.modalities if self._model.processor else ())))
            raise Unsupported(f"This model does not transcribe. It takes chat messages with {takes}.", "model")
        return service


def _services_for(
    model: ServedModel, transcription: str | None, engine: AsyncEngine, encoders: EncoderClient
) -> _Services:
    if not isinstance(model.task, ChatConfig):
        return _Services(None, Transcriber(model, model.task, engine, encoders))
    transcriber = ChatTranscriber(model, model.task, transcription, engine, encoders) if transcription else None
    return _Services(ChatService(model, model.task, engine, encoders), transcriber)
