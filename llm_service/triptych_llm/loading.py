"""Builds everything that serves one checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from triptych_common.errors import InvalidRequest, StartupError
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import MediaProcessor, media_processor
from triptych_common.models.families.audio import WINDOW_POSITIONS
from triptych_common.network import is_loopback
from triptych_common.settings import LlmSettings
from triptych_kernels import CannotLoad, select_kernels
from triptych_kernels.weights import Weights
from triptych_llm.engine.core import Engine
from triptych_llm.inputs.builder import PromptBuilder
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.inputs.template import ChatTemplate, find_template
from triptych_llm.models import load_decoder
from triptych_llm.request import SamplingParams
from triptych_llm.scheduler.scheduler import Scheduler
from triptych_llm.serving.speech.vocabulary import SpeechVocabulary
from triptych_llm.structured_output.call_format import CallFormat
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.sizing import context_length, plan_limits


@dataclass(frozen=True)
class Chat:
    prompts: PromptBuilder
    call_format: CallFormat
    vocab_size: int
    default_sampling: SamplingParams
    default_max_tokens: int | None
    eos: frozenset[int]


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    kernels_name: str
    tokenizer: Tokenizer
    processor: MediaProcessor | None
    limits: PromptLimits
    task: Chat | SpeechVocabulary


def load_model(
    settings: LlmSettings, checkpoint: Checkpoint, encoder_gpu_bytes: Callable[[], Mapping[str, int]] = dict
) -> LoadedModel:
    """Call it on the thread that will run the engine. Only on a GPU does it call `encoder_gpu_bytes`."""
    processor = media_processor(checkpoint, settings.mm_processor_kwargs)
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    original, generation = _load_tokenizer(checkpoint), checkpoint.read_json("generation_config.json")
    eos = _as_set(generation.get("eos_token_id", config.get_text_config().eos_token_id), original.eos_token_id)
    speech = SpeechVocabulary.of(original.get_vocab(), checkpoint) if processor and processor.transcribes else None
    source = find_template(checkpoint, settings.chat_template, original.chat_template)
    template = ChatTemplate(source, original.apply_chat_template, processor)
    controls = original.get_added_vocab() if speech else processor.placeholders.values() if processor else ()
    tokenizer = Tokenizer(original.backend_tokenizer, controls)
    try:
        sampling = SamplingParams.from_generation_config(generation)
        stored_dtype = config.dtype or config.get_text_config().dtype
        kernels = select_kernels(settings.device, settings.dtype, stored_dtype, settings.quantization)
        decoder = load_decoder(config, Weights(checkpoint.weight_files()), kernels)
        sizes = plan_limits(settings, decoder, encoder_gpu_bytes() if kernels.device.type == "cuda" else {})
        runner = ModelRunner(decoder, sizes.total_blocks, sizes.block_size, graphed=not settings.enforce_eager)
    except InvalidRequest as error:
        raise StartupError(f"generation_config.json: {error}") from None
    except CannotLoad as error:
        raise StartupError(str(error)) from None
    kv_tokens = sizes.total_blocks * sizes.block_size
    context = context_length(settings, decoder.shape.max_positions, kv_tokens)
    limits = PromptLimits.of(settings, decoder.shape, context, kv_tokens)
    if speech and limits.context(WINDOW_POSITIONS) < (needed := decoder.shape.max_positions):
        raise StartupError(
            f"a window of speech needs a context of {needed} tokens and {WINDOW_POSITIONS} rows of KV cache beside "
            "it; raise --max-model-len or --kv-cache-memory"
        )
    task = speech or Chat(
        PromptBuilder(tokenizer, template, processor, limits, decoder.input_vocab_size),
        template.call_format,
        vocab_size=decoder.vocab_size,
        default_sampling=sampling,
        default_max_tokens=generation.get("max_new_tokens"),
        eos=frozenset(token for token in eos if token < decoder.vocab_size),
    )
    engine = Engine(
        Scheduler(sizes),
        runner,
        encoder_is_local=kernels.device.type == "cpu" and any(map(is_loopback, settings.encoder)),
    )
    return LoadedModel(engine, kernels.name, tokenizer, processor, limits, task)


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise StartupError(f"{checkpoint.name} has no tokenizer.json")
    return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)


def _as_set(*groups: int | list[int] | None) -> set[int]:
    return {token for ids in groups for token in ([ids] if isinstance(ids, int) else ids or ())}
