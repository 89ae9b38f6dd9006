"""Loads the decoder and serves it."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NoReturn

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from triptych.v1 import llm_pb2, llm_pb2_grpc
from triptych_common.audio.importing import import_librosa
from triptych_common.cpus import CpuUse
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of, media_processor
from triptych_common.network import host_port
from triptych_common.rpc.server import Server
from triptych_common.settings import LlmSettings
from triptych_common.tasks import exit_if_fails
from triptych_common.telemetry import tracing
from triptych_llm.api.servicer import LlmServicer
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.core import EngineCore
from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.loading import load_model, measure_model
from triptych_llm.ranks.machine import start_ranks
from triptych_llm.ranks.placement import own_ranks
from triptych_llm.ranks.rank import Rank
from triptych_llm.serving.served_model import ChatConfig, ServedModel
from triptych_llm.serving.speech.whisper.word_alignment import warm_up

logger = logging.getLogger(__name__)

SERVICE_NAME = llm_pb2.DESCRIPTOR.services_by_name["LlmService"].full_name

_ENCODER_WAIT_S = 120.0
_PROBE_THREADS = 2
_WARM_UP_DELAY_S = 1.0  # An import holds the GIL, and would delay the first health checks.


@contextlib.asynccontextmanager
async def running(
    settings: LlmSettings, checkpoint: Checkpoint, starts_with_encoder: bool = False
) -> AsyncIterator[int]:
    """Serves for the length of the block, and gives the port.

    `starts_with_encoder` says that its encoder is loading on this machine now, which would distort the profile.
    """
    server = Server(settings, settings.port, SERVICE_NAME)
    encoders = EncoderClient(
        settings, checkpoint, media_processor(checkpoint, settings.mm_processor_kwargs, settings.media_io_kwargs)
    )
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(encoders.close)
        rank = start_ranks(settings, checkpoint) if settings.tensor_parallel_size > 1 else None
        if rank:
            stack.enter_context(rank.leading())
        # One thread loads and runs the decoder. A second one would get a second OpenMP team, and slow both.
        thread = stack.enter_context(ThreadPoolExecutor(1, "engine"))
        model, core = await _load(settings, checkpoint, encoders, thread, rank)
        kernels = core.worker.runner.decoder.kernels
        if kernels.device.type == "cpu":
            encoders.own_cpu = CpuUse.of_this_process(kernels.threads * len(own_ranks(settings)))
            encoders.recent_items.shared_steps_s = lambda: core.worker.shared_step_times.total_s
        if starts_with_encoder:
            await encoders.until_loaded(_ENCODER_WAIT_S)
        engine = AsyncEngine(core, encoders.competes_for_cores, encoders.shares_cores, kernels.device.type != "cpu")
        await asyncio.wrap_future(thread.submit(measure_model, model, core))
        if rank:
            rank.watch.begin_serving()
        exit_if_fails(thread.submit(engine.run), "the engine")
        stack.callback(engine.stop)

        tracer = await stack.enter_async_context(tracing.exporting("llm", settings.otlp_traces_endpoint))
        servicer = LlmServicer(settings, checkpoint, model, engine, encoders, tracer, server.stopping)
        stack.enter_context(servicer.metrics.served(settings.host, settings.metrics_port, settings.metrics_prefix))
        register = llm_pb2_grpc.add_LlmServiceServicer_to_server
        port = await stack.enter_async_context(server.listening(register, servicer, settings.max_request_size))
        logger.info(
            "serving the decoder of %s on port %d (%s kernels%s, context of %d tokens, KV cache of %s)",
            checkpoint.name, port, kernels.name, f" on {settings.tensor_parallel_size} ranks" if rank else "",
            model.limits.max_model_len, _cache_in_words(model.limits.cache, settings.kv_cache_dtype),
        )  # fmt: skip
        is_whisper = not isinstance(model.task, ChatConfig)
        if is_whisper or family_of(checkpoint).transcription:
            prepare = warm_up if is_whisper else import_librosa  # Any other model aligns no words.
            loop = asyncio.get_running_loop()
            stack.callback(loop.call_later(_WARM_UP_DELAY_S, loop.run_in_executor, None, prepare).cancel)
        yield port


def _cache_in_words(cache: CacheSize, dtype_name: str) -> str:
    words = str(cache.num_tokens) + ("" if dtype_name == "auto" else f" in {dtype_name}")
    for window in filter(None, (table.window for table in cache.tables)):
        words += f"; layers with a window keep only a request's last {window}"
    if cache.total_states:
        words += f"; recurrent state for {cache.max_stateful_sequences} requests at once"
    return words


def run_headless(settings: LlmSettings, checkpoint: Checkpoint) -> NoReturn:
    """Runs the ranks of a machine other than 0, until the replica ends. Only --health-port answers here."""
    probes = grpc.server(ThreadPoolExecutor(_PROBE_THREADS), options=[("grpc.so_reuseport", 0)])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), probes)

    def on_serving() -> None:
        if settings.health_port:
            probes.add_insecure_port(host_port(settings.host, settings.health_port))
            probes.start()
        ranks = ", ".join(map(str, own_ranks(settings)))
        logger.info("serving the decoder of %s with machine 0; the ranks here are %s", checkpoint.name, ranks)

    start_ranks(settings, checkpoint).follow(on_serving)


async def _load(
    settings: LlmSettings, checkpoint: Checkpoint, encoders: EncoderClient, thread: Executor, rank: Rank | None
) -> tuple[ServedModel, EngineCore]:
    loop = asyncio.get_running_loop()

    def encoder_gpu_bytes() -> Counter[str]:
        """Encoders on the same card take their share before the KV cache takes the rest."""
        asyncio.run_coroutine_threadsafe(encoders.until_loaded(_ENCODER_WAIT_S), loop).result()
        return encoders.gpu_bytes()

    load_lead_runner = rank.load_lead_runner if rank else None
    return await loop.run_in_executor(thread, load_model, settings, checkpoint, encoder_gpu_bytes, load_lead_runner)
