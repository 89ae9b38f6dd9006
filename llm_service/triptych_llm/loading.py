"""Builds everything that serves one checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from triptych_common.checkpoint import Checkpoint
from triptych_common.errors import InvalidRequest, StartupError
from triptych_common.families import family_of
from triptych_common.network import is_loopback
from triptych_common.settings import LlmSettings
from triptych_kernels import CannotLoad, select_kernels
from triptych_kernels.weights import Weights
from triptych_llm.engine import Engine
from triptych_llm.execution.runner import Runner
from triptych_llm.execution.sizing import context_length, plan_limits
from triptych_llm.models.llama import LlamaDecoder
from triptych_llm.prompt.builder import PromptBuilder, PromptLimits
from triptych_llm.prompt.template import ChatTemplate, find_template
from triptych_llm.prompt.tokenizer import Tokenizer
from triptych_llm.request import Sampling
from triptych_llm.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    kernels_name: str
    tokenizer: Tokenizer
    prompts: PromptBuilder
    default_sampling: Sampling
    default_max_tokens: int | None
    eos: frozenset[int]


def load_model(
    settings: LlmSettings, checkpoint: Checkpoint, encoder_gpu_bytes: Callable[[], Mapping[str, int]] = dict
) -> LoadedModel:
    """Call it on the thread that will run the engine. Only on a GPU does it call `encoder_gpu_bytes`."""
    family = family_of(checkpoint)
    rules = family.media_rules(checkpoint, settings.mm_processor_kwargs or {}) if family.media_rules else None
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    original = _load_tokenizer(checkpoint)
    source = find_template(checkpoint, settings.chat_template, original.chat_template)
    template = ChatTemplate(source, original.apply_chat_template, rules.placeholder if rules else None)
    generation = checkpoint.read_json("generation_config.json")
    eos = _as_set(generation.get("eos_token_id", config.get_text_config().eos_token_id)) | _as_set(
        original.eos_token_id
    )
    tokenizer = Tokenizer(original.backend_tokenizer, [rules.placeholder] if rules else [])
    try:
        sampling = Sampling.from_generation_config(generation)
        kernels = select_kernels(settings.device, settings.dtype, config.dtype)
        decoder = LlamaDecoder(config, family.decoder_prefix, Weights(checkpoint.weight_files()), kernels)
        limits = plan_limits(settings, decoder, encoder_gpu_bytes() if kernels.device.type == "cuda" else {})
        runner = Runner(decoder, limits.total_blocks, limits.block_size)
    except InvalidRequest as error:
        raise StartupError(f"generation_config.json: {error}") from None
    except CannotLoad as error:
        raise StartupError(str(error)) from None
    prompt_limits = PromptLimits(
        vocab_size=decoder.vocab_size,
        max_model_len=context_length(settings, decoder, limits),
        min_output_tokens=settings.min_output_tokens,
        max_mm_tokens=settings.max_mm_tokens,
        max_items=settings.limit_mm_per_prompt or {},
    )
    return LoadedModel(
        engine=Engine(Scheduler(limits), runner, encoder_is_local=any(map(is_loopback, settings.encoder))),
        kernels_name=kernels.name,
        tokenizer=tokenizer,
        prompts=PromptBuilder(tokenizer, template, rules, prompt_limits),
        default_sampling=sampling,
        default_max_tokens=generation.get("max_new_tokens"),
        eos=frozenset(token for token in eos if token < decoder.vocab_size),
    )


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise StartupError(f"{checkpoint.name} has no tokenizer.json")
    return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)


def _as_set(ids: int | list[int] | None) -> set[int]:
    return {ids} if isinstance(ids, int) else set(ids or ())
