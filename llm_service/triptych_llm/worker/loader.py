"""Loads a decoder, or one rank's share of it, and gives it a KV cache."""

from collections.abc import Callable, Mapping, Sequence

from transformers import AutoConfig

from triptych_common.cpus import max_threads
from triptych_common.models.adapters import Adapter
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of
from triptych_common.models.quantization import quantization_of
from triptych_common.settings import LlmSettings
from triptych_kernels import select_kernels
from triptych_kernels.weights import Weights
from triptych_llm.layers.adapters import DecoderAdapters
from triptych_llm.layers.kv_scales import warn_of_biased_keys
from triptych_llm.layers.parallel import ONE_RANK, TensorParallel
from triptych_llm.layers.scope import Scope
from triptych_llm.models import Decoder, load_decoder
from triptych_llm.worker import stages
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.sizing import count_kv_bytes, size_cache

EncoderGpuBytes = Callable[[], Mapping[str, int]]
"""Gives the memory that encoders hold on each card, by its UUID. It may wait for them to load."""


@stages.WEIGHTS.explaining()
def build_decoder(
    settings: LlmSettings, checkpoint: Checkpoint, adapters: Sequence[Adapter], parallel: TensorParallel = ONE_RANK
) -> Decoder:
    """The decoder as the settings ask for it. Every rank builds its share with this."""
    config = checkpoint.parsed_config(AutoConfig.for_model)
    stored_dtype = config.dtype or config.get_text_config().dtype
    family = family_of(checkpoint)
    kernels = select_kernels(
        settings.device,
        settings.dtype,
        stored_dtype,
        settings.quantization,
        max_threads(),
        family.overflows_float16,
        kv_dtype_name=settings.kv_cache_dtype,
        activations=settings.activations,
    )
    weights = Weights(checkpoint.weight_files(), quantization_of(checkpoint))
    if settings.kv_cache_dtype == "fp8" and not parallel.rank:
        warn_of_biased_keys(weights, filter(family.is_decoder_tensor, weights.names))
    scope = Scope(weights, kernels, parallel, DecoderAdapters(adapters, kernels, settings.max_loras))
    return load_decoder(family, config, scope)


def load_runner(
    settings: LlmSettings, checkpoint: Checkpoint, adapters: Sequence[Adapter], encoder_gpu_bytes: EncoderGpuBytes
) -> ModelRunner:
    """The whole decoder on one device."""
    decoder = build_decoder(settings, checkpoint, adapters)
    kernels = decoder.kernels
    with stages.LARGEST_STEP.explaining():
        kv_bytes = count_kv_bytes(settings, decoder, encoder_gpu_bytes)
    size = size_cache(settings, decoder.cache_spec, kernels.kv_dtype.itemsize, kv_bytes, kernels.device.type == "cpu")
    graphs = not settings.enforce_eager
    with stages.KV_CACHE.explaining():
        return ModelRunner(
            decoder, size.total_blocks, size.block_size, graphs, None, size.total_states, frees_windows=True
        )
