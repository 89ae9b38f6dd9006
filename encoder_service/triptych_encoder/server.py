"""Starts the encoder service: loads the tower, measures it, and serves it over gRPC."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoConfig

from triptych.v1 import common_pb2, encoder_pb2, encoder_pb2_grpc
from triptych_common import VERSION
from triptych_common.audio.importing import import_librosa
from triptych_common.byte_budget import ByteBudget
from triptych_common.cpus import CpuUse, max_threads, uncontended_clock
from triptych_common.errors import StartupError, as_startup_error
from triptych_common.media import Modality
from triptych_common.models.adapters import Adapter, adapters_of
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import MediaProcessor, family_of, media_processor
from triptych_common.models.quantization import quantization_of
from triptych_common.rpc import wire
from triptych_common.rpc.server import Server
from triptych_common.settings import GIB, MIB, EncoderSettings
from triptych_common.tasks import exit_if_fails
from triptych_common.telemetry import tracing
from triptych_encoder.batcher import TileBatcher
from triptych_encoder.encoder import Encoder
from triptych_encoder.library import MediaLibrary
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.profiling import measure_seconds_per_token
from triptych_encoder.servicer import DATA_TYPES, EncoderServicer
from triptych_encoder.towers import Tower, load_tower
from triptych_kernels import CannotLoad, Kernels, select_kernels
from triptych_kernels.out_of_memory import LoadingStage
from triptych_kernels.weights import Weights

logger = logging.getLogger(__name__)

SERVICE_NAME = encoder_pb2.DESCRIPTOR.services_by_name["EncoderService"].full_name

_ELSEWHERE = "another device (--encoder-device under `serve`, or else --device)"
_SMALLER_BATCHES = "a lower --encoder-batch-memory, smaller images by --mm-processor-kwargs"
_WEIGHTS = LoadingStage(
    "loading the encoder's weights and adapters",
    card_advice=f"--quantization int8, a smaller KV cache in an LLM service on this card, or {_ELSEWHERE}",
    host_advice="--quantization int8 or fewer --lora-modules",
)
_WARM_UP = LoadingStage(
    "warming up the encoder",
    card_advice=f"{_SMALLER_BATCHES}, a smaller KV cache in an LLM service on this card, or {_ELSEWHERE}",
    host_advice=f"{_SMALLER_BATCHES}, or --quantization int8",
)


@contextlib.contextmanager
def _stage(stage: LoadingStage) -> Iterator[None]:
    """Raises StartupError if the block runs out of memory, or finds that the tower cannot be served."""
    with as_startup_error(CannotLoad), stage.explaining():
        yield


def _batch_bytes(settings: EncoderSettings, kernels: Kernels) -> int:
    """The memory that a batch's activations may take.

    A CPU's default is small: one tile already keeps it busy, so a larger batch would only delay the first embeddings.
    """
    return settings.encoder_batch_memory or (48 * MIB if kernels.device.type == "cpu" else GIB)


@contextlib.contextmanager
def _importing_audio_libraries(processor: MediaProcessor) -> Iterator[None]:
    """Imports librosa on another thread during the block, if the model takes audio, so that no request waits for it."""
    with ThreadPoolExecutor(1, "import") as thread:
        imported = thread.submit(import_librosa) if Modality.AUDIO in processor.modalities else None
        yield
        if imported:
            imported.result()


def prepare_tower(
    settings: EncoderSettings, checkpoint: Checkpoint, processor: MediaProcessor, adapters: Sequence[Adapter] = ()
) -> tuple[Tower, Kernels]:
    """Loads the tower and warms it up, which compiles the kernels and, on a GPU, reserves the largest batch's memory.

    Call it on the thread that will run the tower. Raises StartupError if the checkpoint cannot be served.
    """
    family = family_of(checkpoint)
    config = checkpoint.parsed_config(AutoConfig.for_model)
    with _stage(_WEIGHTS):
        kernels = select_kernels(
            settings.device,
            settings.dtype,
            config.dtype,
            settings.quantization,
            max_threads(),
            family.overflows_float16,
            activations=settings.activations,
        )
        with _importing_audio_libraries(processor):
            weights = Weights(checkpoint.weight_files(family.is_tower_tensor), quantization_of(checkpoint))
            tower = load_tower(family, config, processor, weights, kernels, adapters)
    with _stage(_WARM_UP):
        tower.warm_up()
        if kernels.device.type != "cpu":
            _run_largest_batch(tower, _batch_bytes(settings, kernels))
    return tower, kernels


def _run_largest_batch(tower: Tower, batch_bytes: int) -> None:
    tile = tower.blank_tile(largest=True)
    batch = [tile] * max(1, batch_bytes // tower.activation_bytes(tile))
    for fingerprint in tower.adapters.fingerprints:
        with tower.adapters.applied(fingerprint):
            tower.run(batch, lambda: True)


def _identity(checkpoint: Checkpoint) -> common_pb2.ModelIdentity:
    """Without a fingerprint if a file of the decoder is missing, and so are its samples."""
    try:
        return wire.write_identity(checkpoint)
    except StartupError as error:
        logger.warning("callers too old to compare the tower's fingerprint cannot use this encoder, since %s", error)
        return common_pb2.ModelIdentity(name=checkpoint.name, architecture=checkpoint.architecture)


def _tower_info(
    settings: EncoderSettings,
    processor: MediaProcessor,
    tower: Tower,
    kernels: Kernels,
    seconds_per_token: float,
) -> encoder_pb2.EncoderServiceInfoResponse:
    """What Info says of the loaded tower and of where it runs."""
    info = encoder_pb2.EncoderServiceInfoResponse(
        modalities=[wire.MODALITIES[modality] for modality in processor.modalities],
        hidden_size=tower.hidden_size,
        dtype=DATA_TYPES[kernels.dtype],
        max_media_bytes=settings.max_request_size,
        max_image_pixels=settings.max_image_pixels,
        max_media_duration_s=settings.max_media_duration,
        version=VERSION,
        seconds_per_token=seconds_per_token,
    )
    if kernels.device.type == "cuda":
        info.gpu_uuid = str(torch.cuda.get_device_properties(kernels.device).uuid)
        info.gpu_memory_bytes = torch.cuda.memory_reserved(kernels.device)
    else:
        info.cpu.CopyFrom(wire.write_cpu_use(CpuUse.of_this_process(kernels.threads)))
    return info


@contextlib.asynccontextmanager
async def running(settings: EncoderSettings, checkpoint: Checkpoint) -> AsyncIterator[int]:
    """Runs the encoder service for the length of the block, and yields its port."""
    if (processor := media_processor(checkpoint, settings.mm_processor_kwargs, settings.media_io_kwargs)) is None:
        raise StartupError(f"{checkpoint.name} takes only text, so it needs no encoder")
    tower_fingerprint = checkpoint.fingerprint_of(family_of(checkpoint).is_tower_tensor)
    info = encoder_pb2.EncoderServiceInfoResponse(model=_identity(checkpoint), tower_fingerprint=tower_fingerprint)
    adapters = adapters_of(settings, checkpoint)
    for adapter in adapters:
        info.adapters.add(name=adapter.name, fingerprint=adapter.tower_fingerprint)
    server = Server(settings, settings.port, SERVICE_NAME)
    async with contextlib.AsyncExitStack() as stack:
        # One thread loads and runs the tower. A second one would get a second OpenMP team, and slow both.
        thread = stack.enter_context(ThreadPoolExecutor(1, "tower"))
        preparing = thread.submit(prepare_tower, settings, checkpoint, processor, adapters)
        tower, kernels = await asyncio.wrap_future(preparing)
        on_cpu = kernels.device.type == "cpu"
        # Other services often load on the same cores meanwhile.
        clock = functools.partial(uncontended_clock, kernels.threads) if on_cpu else time.perf_counter
        measure = _stage(_WARM_UP)(measure_seconds_per_token)
        seconds_per_token = await asyncio.wrap_future(thread.submit(measure, tower, on_cpu, clock))
        info.MergeFrom(_tower_info(settings, processor, tower, kernels, seconds_per_token))

        metrics = EncoderMetrics(settings.served_names[0])
        stack.enter_context(metrics.served(settings.host, settings.metrics_port, settings.metrics_prefix))
        tracer = await stack.enter_async_context(tracing.exporting("encoder", settings.otlp_traces_endpoint))

        batcher = TileBatcher(tower, thread, _batch_bytes(settings, kernels), settings.embedding_cache_memory, metrics)
        batching = asyncio.create_task(batcher.run())
        exit_if_fails(batching, "the encoder")
        stack.callback(batching.cancel)
        encoder = Encoder(tower_fingerprint, tower, batcher, metrics)
        library = MediaLibrary(processor, settings, metrics)
        stack.push_async_callback(library.aclose)
        budget = ByteBudget(settings.max_queued_bytes)
        metrics.gauge("encoder_queued_bytes", "Bytes that open streams hold.", lambda: budget.used_bytes)
        servicer = EncoderServicer(library, encoder, processor, tower.tensor_names, info, budget, metrics, tracer)
        register = encoder_pb2_grpc.add_EncoderServiceServicer_to_server
        async with server.listening(register, servicer) as port:
            logger.info("serving the encoder of %s on port %d (%s kernels)", checkpoint.name, port, kernels.name)
            yield port
