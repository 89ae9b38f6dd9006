"""The LlmService protocol."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from triptych.v1 import llm_pb2 as pb
from triptych_common import VERSION
from triptych_common.errors import InvalidRequest, ModelNotFound, TooLarge, Unsupported, quoted
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.rpc import status, wire
from triptych_common.settings import LlmSettings
from triptych_common.telemetry.tracing import Tracer
from triptych_llm.api import translate
from triptych_llm.api.admission import Ledger
from triptych_llm.encoder.client import EncoderPool
from triptych_llm.engine.async_engine import EngineLoop
from triptych_llm.engine.dispatch import Dispatcher
from triptych_llm.loading import Chat, LoadedModel
from triptych_llm.request import require
from triptych_llm.serving.capacity.forecast import Forecaster
from triptych_llm.serving.chat import Generator
from triptych_llm.serving.speech.transcriber import Transcriber
from triptych_llm.telemetry.request_stats import Account

_METRICS_TIMEOUT_S = 1.0


class LlmServicer:
    def __init__(
        self,
        settings: LlmSettings,
        checkpoint: Checkpoint,
        model: LoadedModel,
        engine: EngineLoop,
        encoders: EncoderPool,
        tracer: Tracer,
    ) -> None:
        self._settings, self._model, self._encoders = settings, model, encoders
        self._identity = wire.write_identity(checkpoint)
        self._names = settings.served_model_name or (checkpoint.name,)
        self.ledger = Ledger(settings, self._names[0], model.engine.scheduler, tracer)
        self.ledger.metrics.gauge(
            "encoder_replicas_serving", "Encoders that answer.", lambda: len(encoders.replicas.serving())
        )
        self._forecaster, dispatcher = Forecaster(model, engine, encoders), Dispatcher(engine, model.limits.packing)
        self._worker = (
            Generator(model, model.task, dispatcher, encoders)
            if isinstance(model.task, Chat)
            else Transcriber(model, model.task, dispatcher, encoders)
        )

    async def Generate(self, message: pb.GenerateRequest, context: status.Context) -> None:
        async with status.reporting_errors(context):
            with self.ledger.open("Generate", context, translate.read_request_id(message.request_id)) as account:
                generator = self._generator(message.model)
                request = translate.read_request(message, generator.default_sampling)
                account.hold_bytes(request.size_bytes)
                async with contextlib.aclosing(generator.generate(request, account)) as events:
                    async for event in events:
                        await context.write(translate.write_event(event, account.request_id, self._names[0]))

    async def Transcribe(self, messages: AsyncIterator[pb.TranscribeRequest], context: status.Context) -> None:
        async with status.reporting_errors(context), status.heard_out(messages):
            if not (first := await anext(messages, pb.TranscribeRequest())).HasField("options"):
                raise InvalidRequest("A stream starts with `options`.")
            with self.ledger.open(
                "Transcribe", context, translate.read_request_id(first.options.request_id)
            ) as account:
                transcriber = self._transcriber(first.options.model)
                request = translate.read_speech_request(first.options, await self._receive_file(messages, account))
                async with contextlib.aclosing(transcriber.transcribe(request, account)) as events:
                    async for event in events:
                        await context.write(translate.write_speech_event(event, account.request_id, self._names[0]))

    async def CountTokens(self, message: pb.CountTokensRequest, context: status.Context) -> pb.CountTokensResponse:
        async with status.reporting_errors(context):
            request_id = translate.read_request_id(message.request.request_id)
            with (
                self.ledger.tracer.serving("CountTokens", context.invocation_metadata(), request_id),
                self.ledger.bytes.claim() as hold_bytes,
            ):
                generator = self._generator(message.request.model)
                request = translate.read_request(message.request, generator.default_sampling)
                hold_bytes(request.size_bytes)
                prompt = await generator.count(request, request_id)
            return pb.CountTokensResponse(
                usage=translate.write_usage(prompt.usage()),
                media=[translate.write_media(item.report) for item in prompt.media],
                token_ids=prompt.tokens,
                max_model_len=self._model.limits.max_model_len,
            )

    async def Detokenize(self, message: pb.DetokenizeRequest, context: status.Context) -> pb.DetokenizeResponse:
        async with status.reporting_errors(context):
            self._check_name(message.model)
            task, tokenizer, most = self._model.task, self._model.tokenizer, self._model.limits.max_model_len
            require(len(message.token_ids) <= most, "tokens", f"at most the context's {most}")
            size = max(tokenizer.size, task.vocab_size if isinstance(task, Chat) else 0)
            require(max(message.token_ids, default=0) < size, "tokens", f"below {size}")
            return pb.DetokenizeResponse(text=await asyncio.to_thread(tokenizer.spell, message.token_ids))

    async def Capacity(self, message: pb.CapacityRequest, context: status.Context) -> pb.CapacityResponse:
        async with status.reporting_errors(context):
            self._check_name(message.model)
            forecast = await self._forecaster.forecast(translate.read_workload(message), message.concurrency)
            return translate.write_forecast(forecast, self._model.limits.kv_tokens, self._settings.max_num_queued_reqs)

    async def Metrics(
        self, message: pb.LlmServiceMetricsRequest, context: status.Context
    ) -> pb.LlmServiceMetricsResponse:
        encoders = await self._encoders.metrics(_METRICS_TIMEOUT_S)
        return pb.LlmServiceMetricsResponse(text=self.ledger.metrics.text(), encoders=encoders)

    async def Info(self, message: pb.LlmServiceInfoRequest, context: status.Context) -> pb.LlmServiceInfoResponse:
        encoders = await self._encoders.problems()
        scheduler, processor = self._model.engine.scheduler, self._model.processor  # Only lengths are read here.
        return pb.LlmServiceInfoResponse(
            model=self._identity,
            served_names=self._names,
            modalities=[wire.MODALITIES[modality] for modality in (processor.modalities if processor else ())],
            max_model_len=self._model.limits.max_model_len,
            max_request_bytes=self._settings.max_request_size,
            kv_cache=pb.KvCacheState(
                block_size=scheduler.limits.block_size,
                total_blocks=scheduler.pool.total,
                free_blocks=scheduler.pool.free,
            ),
            running_requests=len(scheduler.running),
            waiting_requests=len(scheduler.waiting),
            encoders=[
                pb.EncoderState(address=address, serving=not problem, problem=problem)
                for address, problem in encoders.items()
            ],
            version=VERSION,
            transcribes=isinstance(self._worker, Transcriber),
        )

    async def _receive_file(self, messages: AsyncIterator[pb.TranscribeRequest], account: Account) -> bytes:
        data, most = bytearray(), self._settings.max_request_size
        async for message in messages:
            if not message.HasField("data"):
                raise InvalidRequest("After `options`, a stream takes only `data`.")
            if len(data) + len(piece := message.data) > most:
                raise TooLarge(f"The file is over {most:,} bytes (--max-request-size).", "file")
            account.hold_bytes(len(piece))
            data += piece
        return bytes(data)

    def _check_name(self, model: str) -> None:
        if model and model not in self._names:
            served = ", ".join(self._names)
            raise ModelNotFound(f"The model {quoted(model)} does not exist. Served here: {served}.", "model")

    def _generator(self, model: str) -> Generator:
        self._check_name(model)
        if not isinstance(self._worker, Generator):
            raise Unsupported("This model takes only audio, at /v1/audio/transcriptions or Transcribe.", "model")
        return self._worker

    def _transcriber(self, model: str) -> Transcriber:
        self._check_name(model)
        if not isinstance(self._worker, Transcriber):
            takes = ", ".join(("text", *(self._model.processor.modalities if self._model.processor else ())))
            raise Unsupported(f"This model does not transcribe. It takes chat messages with {takes}.", "model")
        return self._worker
