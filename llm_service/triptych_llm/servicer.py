"""The LlmService protocol."""

import contextlib
from collections.abc import AsyncIterator

from triptych.v1 import llm_pb2 as pb
from triptych_common import VERSION, rpc, wire
from triptych_common.checkpoint import Checkpoint
from triptych_common.errors import InvalidRequest, ModelNotFound, TooLarge, Unsupported, quoted
from triptych_common.settings import LlmSettings
from triptych_llm import translate
from triptych_llm.admission import Admission
from triptych_llm.dispatch import Dispatcher
from triptych_llm.encoder_client import EncoderPool
from triptych_llm.generation import Generator
from triptych_llm.loading import Chat, LoadedModel
from triptych_llm.speech.transcriber import Transcriber

_SURVEY_TIMEOUT_S = 1.0


class LlmServicer:
    def __init__(
        self,
        settings: LlmSettings,
        checkpoint: Checkpoint,
        model: LoadedModel,
        dispatcher: Dispatcher,
        encoders: EncoderPool,
    ) -> None:
        self._settings, self._model, self._encoders = settings, model, encoders
        self._identity = wire.write_identity(checkpoint)
        self._names = settings.served_model_name or (checkpoint.name,)
        self._admission = Admission(model.engine.scheduler, settings.max_num_queued_reqs)
        self._worker = (
            Generator(model, model.task, dispatcher, encoders)
            if isinstance(model.task, Chat)
            else Transcriber(model, model.task, dispatcher, encoders)
        )

    async def Generate(self, message: pb.GenerateRequest, context: rpc.Context) -> None:
        async with rpc.reporting_errors(context):
            generator = self._generator(message.model)
            request = translate.read_request(message, generator.default_sampling)
            with self._admission.open(request.id) as account:
                async with contextlib.aclosing(generator.generate(request, account)) as events:
                    async for event in events:
                        await context.write(translate.write_event(event, request.id, self._names[0]))

    async def Transcribe(self, messages: AsyncIterator[pb.TranscribeRequest], context: rpc.Context) -> None:
        async with rpc.reporting_errors(context), rpc.heard_out(messages):
            if not (first := await anext(messages, pb.TranscribeRequest())).HasField("options"):
                raise InvalidRequest("A stream starts with `options`.")
            transcriber = self._transcriber(first.options.model)
            with self._admission.open(translate.read_request_id(first.options.request_id)) as account:
                request = translate.read_speech_request(first.options, await self._receive_file(messages))
                async with contextlib.aclosing(transcriber.transcribe(request, account)) as events:
                    async for event in events:
                        await context.write(translate.write_speech_event(event, account.request_id, self._names[0]))

    async def CountTokens(self, message: pb.CountTokensRequest, context: rpc.Context) -> pb.CountTokensResponse:
        async with rpc.reporting_errors(context):
            generator = self._generator(message.request.model)
            prompt = await generator.count(translate.read_request(message.request, generator.default_sampling))
            return pb.CountTokensResponse(
                usage=translate.write_usage(prompt.usage()),
                media=[translate.write_media(item.report) for item in prompt.media],
                token_ids=prompt.tokens,
                max_model_len=self._model.limits.max_model_len,
            )

    async def Info(self, message: pb.LlmServiceInfoRequest, context: rpc.Context) -> pb.LlmServiceInfoResponse:
        encoders = await self._encoders.survey(_SURVEY_TIMEOUT_S)
        scheduler, rules = self._model.engine.scheduler, self._model.rules  # Only lengths are read here.
        return pb.LlmServiceInfoResponse(
            model=self._identity,
            served_names=self._names,
            modalities=[wire.MODALITIES[modality] for modality in (rules.modalities if rules else ())],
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
                pb.EncoderState(address=address, problem=state)
                if isinstance(state, str)
                else pb.EncoderState(address=address, serving=True)
                for address, state in encoders.items()
            ],
            version=VERSION,
            transcribes=isinstance(self._worker, Transcriber),
        )

    async def _receive_file(self, messages: AsyncIterator[pb.TranscribeRequest]) -> bytes:
        data, most = bytearray(), self._settings.max_request_size
        async for message in messages:
            if not message.HasField("data"):
                raise InvalidRequest("After `options`, a stream takes only `data`.")
            if len(data) + len(piece := message.data) > most:
                raise TooLarge(f"The file is over {most:,} bytes (--max-request-size).", "file")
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
            takes = ", ".join(("text", *(self._model.rules.modalities if self._model.rules else ())))
            raise Unsupported(f"This model does not transcribe. It takes chat messages with {takes}.", "model")
        return self._worker
