"""Loads the decoder and serves it."""

import asyncio
import contextlib
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor

from triptych.v1 import llm_pb2, llm_pb2_grpc
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import media_processor
from triptych_common.rpc.server import Server
from triptych_common.settings import LlmSettings
from triptych_common.telemetry import tracing
from triptych_llm.api.servicer import LlmServicer
from triptych_llm.encoder.client import EncoderPool
from triptych_llm.engine.async_engine import EngineLoop
from triptych_llm.loading import load_model

logger = logging.getLogger(__name__)

SERVICE_NAME = llm_pb2.DESCRIPTOR.services_by_name["LlmService"].full_name

_ENCODER_WAIT_S = 120.0


@contextlib.asynccontextmanager
async def running(settings: LlmSettings, checkpoint: Checkpoint) -> AsyncIterator[int]:
    """Serves for the length of the block, and gives the port."""
    loop, server = asyncio.get_running_loop(), Server(settings, settings.port, SERVICE_NAME)
    processor = media_processor(checkpoint, settings.mm_processor_kwargs)
    encoders = EncoderPool(settings, checkpoint, processor)

    def encoder_gpu_bytes() -> Counter[str]:
        """Encoders on the same card take their share before the KV cache takes the rest."""
        if settings.kv_cache_memory is not None:
            return Counter()
        return asyncio.run_coroutine_threadsafe(encoders.gpu_bytes(_ENCODER_WAIT_S), loop).result()

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(encoders.close)
        # One thread loads and runs the decoder. A second one would get a second OpenMP team, and slow both.
        thread = stack.enter_context(ThreadPoolExecutor(1, "engine"))
        model = await asyncio.wrap_future(thread.submit(load_model, settings, checkpoint, encoder_gpu_bytes))
        engine = EngineLoop(model.engine)
        thread.submit(engine.run).add_done_callback(_exit_if_crashed)
        stack.callback(engine.stop)
        tracer = await stack.enter_async_context(tracing.exporting("llm", settings.otlp_traces_endpoint))
        servicer = LlmServicer(settings, checkpoint, model, engine, encoders, tracer)
        stack.enter_context(
            servicer.ledger.metrics.served(settings.host, settings.metrics_port, settings.metrics_prefix)
        )
        register = llm_pb2_grpc.add_LlmServiceServicer_to_server
        port = await stack.enter_async_context(server.listening(register, servicer, settings.max_request_size))
        limits = model.engine.scheduler.limits
        logger.info(
            "serving the decoder of %s on port %d (%s kernels, context of %d tokens, KV cache of %d)",
            checkpoint.name, port, model.kernels_name, model.limits.max_model_len,
            limits.total_blocks * limits.block_size,
        )  # fmt: skip
        yield port


def _exit_if_crashed(engine: Future[None]) -> None:
    """Without its engine the service would look healthy and answer nothing."""
    if error := engine.exception():
        logger.critical("the engine crashed", exc_info=error)
        os._exit(1)
