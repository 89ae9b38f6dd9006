"""The LlmService protocol."""

import contextlib

from triptych.v1 import llm_pb2 as pb
from triptych_common import VERSION, rpc, wire
from triptych_common.checkpoint import Checkpoint
from triptych_common.errors import ModelNotFound, quoted
from triptych_common.settings import LlmSettings
from triptych_llm import translate
from triptych_llm.encoder_client import EncoderPool
from triptych_llm.generation import Accepted, Delta, Generator
from triptych_llm.loading import LoadedModel
from triptych_llm.request import Request

_SURVEY_TIMEOUT_S = 1.0


class LlmServicer:
    def __init__(
        self,
        settings: LlmSettings,
        checkpoint: Checkpoint,
        model: LoadedModel,
        generator: Generator,
        encoders: EncoderPool,
    ) -> None:
        self._settings, self._model, self._generator, self._encoders = settings, model, generator, encoders
        self._identity = wire.write_identity(checkpoint)
        self._names = settings.served_model_name or (checkpoint.name,)

    async def Generate(self, message: pb.GenerateRequest, context: rpc.Context) -> None:
        async with rpc.reporting_errors(context):
            request = self._read(message)
            async with contextlib.aclosing(self._generator.generate(request)) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        reply = pb.GenerateResponse(delta=pb.Delta(text=event.text, token_ids=event.token_ids))
                    elif isinstance(event, Accepted):
                        usage = translate.write_usage(event.usage)
                        accepted = pb.Accepted(request_id=request.id, model=self._names[0], usage=usage)
                        reply = pb.GenerateResponse(accepted=accepted)
                    else:
                        reply = pb.GenerateResponse(finished=translate.write_finished(event))
                    await context.write(reply)

    async def CountTokens(self, message: pb.CountTokensRequest, context: rpc.Context) -> pb.CountTokensResponse:
        async with rpc.reporting_errors(context):
            prompt = await self._generator.count(self._read(message.request))
            return pb.CountTokensResponse(
                usage=translate.write_usage(prompt.usage()),
                media=[translate.write_media(item.report) for item in prompt.media],
                token_ids=prompt.tokens,
                max_model_len=self._model.prompts.limits.max_model_len,
            )

    async def Info(self, message: pb.LlmServiceInfoRequest, context: rpc.Context) -> pb.LlmServiceInfoResponse:
        encoders = await self._encoders.survey(_SURVEY_TIMEOUT_S)
        scheduler, prompts = self._model.engine.scheduler, self._model.prompts  # Only lengths are read here.
        return pb.LlmServiceInfoResponse(
            model=self._identity,
            served_names=self._names,
            modalities=[wire.MODALITIES[modality] for modality in prompts.modalities],
            max_model_len=prompts.limits.max_model_len,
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
        )

    def _read(self, message: pb.GenerateRequest) -> Request:
        if message.model and message.model not in self._names:
            served = ", ".join(self._names)
            raise ModelNotFound(f"The model {quoted(message.model)} does not exist. Served here: {served}.", "model")
        return translate.read_request(message, self._model.default_sampling)
