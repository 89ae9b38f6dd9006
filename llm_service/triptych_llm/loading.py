"""Builds everything that serves one checkpoint."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

from triptych_common.errors import StartupError, as_startup_error
from triptych_common.models.adapters import Adapter, adapters_of
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import MediaProcessor, media_processor
from triptych_common.models.families.audio import WINDOW_POSITIONS
from triptych_common.settings import LlmSettings
from triptych_common.settings.speculation import NgramConfig
from triptych_kernels import CannotLoad
from triptych_llm.encoder.shape import EmbeddingShape
from triptych_llm.engine.core import EngineCore
from triptych_llm.inputs.builder import PromptBuilder
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.models import Decoder
from triptych_llm.scheduler.scheduler import Scheduler, SchedulerConfig
from triptych_llm.serving.served_model import ChatConfig, ServedModel
from triptych_llm.text_formats import TextFormat, read_text_formats
from triptych_llm.worker import stages
from triptych_llm.worker.draft_costs import measure_draft_costs
from triptych_llm.worker.loader import EncoderGpuBytes, load_runner
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.profiling import profile
from triptych_llm.worker.sizing import CPU_PLAIN_CONTEXT, context_length, step_limits
from triptych_llm.worker.trials import run_smallest_step
from triptych_llm.worker.worker import Worker


def load_model(
    settings: LlmSettings,
    checkpoint: Checkpoint,
    encoder_gpu_bytes: EncoderGpuBytes = dict,
    load_lead_runner: Callable[[Sequence[Adapter], EncoderGpuBytes], ModelRunner] | None = None,
) -> tuple[ServedModel, EngineCore]:
    """Call it on the thread that will run the engine. The small files come first, so that their faults show at once.

    `load_lead_runner` is for rank 0 of several.
    """
    processor = media_processor(checkpoint, settings.mm_processor_kwargs, settings.media_io_kwargs)
    if processor:
        processor.prepare()
    adapters = adapters_of(settings, checkpoint)
    formats = read_text_formats(settings, checkpoint, processor, adapters)

    load = load_lead_runner or partial(load_runner, settings, checkpoint)
    with as_startup_error(CannotLoad):
        core = _build_engine(settings, checkpoint, load(adapters, encoder_gpu_bytes))
    decoder = core.worker.runner.decoder
    base = formats[0]
    limits = _prompt_limits(settings, decoder, core.scheduler.config, transcribes=base.speech is not None)
    models = {text: _served_model(settings, text, processor, limits, decoder) for text in dict.fromkeys(formats)}
    adapted = dict(zip(adapters, formats[1:], strict=True))
    for adapter, text in adapted.items():
        if text.tokenizer.size > (most := max(decoder.input_vocab_size, base.tokenizer.size)):
            sizes = f"{text.tokenizer.size} tokens in its tokenizer, where the base has {most}"
            raise StartupError(f"the adapter {adapter.name} has a resized vocabulary ({sizes})")
    return dataclasses.replace(models[base], adapted={each: models[text] for each, text in adapted.items()}), core


def measure_model(model: ServedModel, core: EngineCore) -> None:
    """Records the graphs, and times steps and drafts. Call it on the engine's thread, before any request."""
    limits = core.scheduler.config.max_seqs, core.scheduler.config.max_batched_tokens
    with as_startup_error(CannotLoad), stages.WARM_UP.explaining():
        profile(core.worker, *limits, model.limits.max_model_len)
        core.scheduler.drafts.costs = measure_draft_costs(core.worker.runner, *limits)


def _served_model(
    settings: LlmSettings, text: TextFormat, processor: MediaProcessor | None, limits: PromptLimits, decoder: Decoder
) -> ServedModel:
    task = text.speech or ChatConfig(
        PromptBuilder(text.tokenizer, text.template, processor, limits, decoder.input_vocab_size),
        text.template.call_format,
        vocab_size=decoder.vocab_size,
        default_sampling=text.generation.sampling,
        default_max_tokens=text.generation.default_max_tokens,
        eos_token_ids=frozenset(token_id for token_id in text.eos_token_ids if token_id < decoder.vocab_size),
        max_tokens=text.generation.max_tokens,
        reasoning=text.reasoning,
        ngrams=NgramConfig.of(settings.speculative_config),
    )
    return ServedModel(text.tokenizer, processor, limits, task, settings.seed)


def _build_engine(settings: LlmSettings, checkpoint: Checkpoint, runner: ModelRunner) -> EngineCore:
    on_cpu = runner.decoder.kernels.device.type == "cpu"
    max_tokens, max_seqs = step_limits(settings, on_cpu)
    plain_context = CPU_PLAIN_CONTEXT if on_cpu else math.inf
    scheduling = SchedulerConfig(
        runner.block_layout.size(runner.block_size, runner.total_blocks, runner.total_states, max_tokens),
        max_seqs,
        settings.enable_prefix_caching,
        plain_context,
        max_adapters=settings.max_loras or math.inf,
        vocab_size=runner.decoder.vocab_size,
        max_lookahead=settings.encoder_lookahead_memory // EmbeddingShape.of(checkpoint).most_bytes,
        async_scheduling=settings.async_scheduling and runner.decoder.kernels.queues_work,
    )
    with stages.WARM_UP.explaining():
        run_smallest_step(runner)  # It compiles the kernels.
    return EngineCore(Scheduler(scheduling), Worker(runner, scheduling.cache.tables))


def _prompt_limits(
    settings: LlmSettings, decoder: Decoder, scheduling: SchedulerConfig, transcribes: bool
) -> PromptLimits:
    spec = decoder.cache_spec
    max_model_len = context_length(settings, spec.max_positions, scheduling.cache.longest_sequence())
    limits = PromptLimits.of(settings, spec, max_model_len, scheduling.cache)
    if transcribes and limits.context(WINDOW_POSITIONS) < spec.max_positions:
        raise StartupError(
            f"a window of speech needs a context of {spec.max_positions} tokens, and KV cache for {WINDOW_POSITIONS} "
            "embeddings beside it; raise --max-model-len or --kv-cache-memory"
        )
    return limits
