"""How large the KV cache and a step may be."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch

from triptych_common.errors import StartupError
from triptych_common.settings import GIB, MIB, LlmSettings
from triptych_llm.layers.block_layout import BlockLayout
from triptych_llm.layers.cache_size import CacheSize
from triptych_llm.layers.cache_spec import KvCacheSpec
from triptych_llm.models import Decoder
from triptych_llm.request import SamplingParams
from triptych_llm.worker.cuda_graphs import graph_sizes
from triptych_llm.worker.model_runner import ChunkInput, ModelRunner
from triptych_llm.worker.protocol import PromptToken
from triptych_llm.worker.sampler import SamplerConfig
from triptych_llm.worker.token_limits import AllowedTokensLogitsProcessor
from triptych_llm.worker.trials import GREEDY, StepShape, run_trial, trial_inputs

CPU_KV_BYTES = 2 * GIB
CPU_PLAIN_CONTEXT = 2048  # From here on attention is much of a step, and smaller chunks are as efficient.
CUDA_CONTEXT_BYTES = 768 * MIB  # An allowance for what each process takes outside torch's allocator.
_NCCL_BYTES = GIB  # And for a rank's buffers.
GRAPH_BYTES = 8 * MIB  # And for a CUDA graph's own inputs, outputs and launches.
_LEAST_DRAFT_ROWS = 64
_FEWEST_STATES = 2  # A sequence's own, and a snapshot.
_MOST_STATES_A_SEQUENCE = 4  # For each of --max-num-seqs.
_LONG_TRIAL_TOKENS = 1024
_WIDE_TRIAL_CONTEXT = 1024
_WIDEST_NUCLEUS = SamplingParams(temperature=1e6, top_p=0.99, repetition_penalty=1.1)


def outside_torch_bytes(settings: LlmSettings) -> int:
    """An allowance for what an LLM service takes of each card that torch's allocator does not count."""
    return CUDA_CONTEXT_BYTES + (_NCCL_BYTES if settings.tensor_parallel_size > 1 else 0)


def step_limits(settings: LlmSettings, on_cpu: bool) -> tuple[int, int]:
    """The most tokens and sequences in a step. On a CPU, 256 tokens are as efficient as more, and pause less."""
    max_tokens = settings.max_num_batched_tokens or (256 if on_cpu else 4096)
    return max_tokens, min(settings.max_num_seqs or (64 if on_cpu else 256), max_tokens)


def most_logit_rows(max_seqs: int, max_tokens: int) -> int:
    """Of a step with those limits. Drafts have some room even where few sequences may run."""
    return min(max(max_seqs, _LEAST_DRAFT_ROWS), max_tokens)


def largest_step(settings: LlmSettings, spec: KvCacheSpec) -> tuple[int, int]:
    """The tokens and rows of logits for which a card must have working memory."""
    max_tokens, max_seqs = step_limits(settings, on_cpu=False)
    return max_tokens + spec.longest_two_way_run, most_logit_rows(max_seqs, max_tokens)


def count_kv_bytes(settings: LlmSettings, decoder: Decoder, encoder_gpu_bytes: Callable[[], Mapping[str, int]]) -> int:
    """The size of the KV cache. Only to share out a GPU does it ask what encoders hold there, by the card's UUID."""
    kv_bytes = settings.kv_cache_memory
    device = decoder.kernels.device
    if device.type != "cpu":
        with _room_for_graphs(settings, decoder):
            _run_largest_step(settings, decoder)
            if not decoder.kernels.attends_in_place:
                _run_longest_contexts(settings, decoder)
            if kv_bytes is None:
                kv_bytes = _left_on_gpu(device, settings, encoder_gpu_bytes())
    elif kv_bytes is None:
        kv_bytes = CPU_KV_BYTES
    return kv_bytes


def least_kv_bytes(settings: LlmSettings, spec: KvCacheSpec, item_bytes: int) -> int:
    """Of a cache that holds one token."""
    layout = BlockLayout(spec)
    return len(layout.tables) * layout.block_bytes(settings.block_size, item_bytes) + _FEWEST_STATES * spec.state_bytes


def size_cache(settings: LlmSettings, spec: KvCacheSpec, item_bytes: int, kv_bytes: int, on_cpu: bool) -> CacheSize:
    """Divides memory into blocks and state slots. States get up to half, but leave room for --max-model-len."""
    max_tokens, max_seqs = step_limits(settings, on_cpu)
    layout = BlockLayout(spec)
    block_bytes = layout.block_bytes(settings.block_size, item_bytes)
    states = 0
    if spec.state_bytes:
        context_blocks = layout.size(settings.block_size, 0, 0, max_tokens).blocks_for(settings.max_model_len or 1)
        room_bytes = min(kv_bytes // 2, kv_bytes - context_blocks * block_bytes)
        states = max(_FEWEST_STATES, min(room_bytes // spec.state_bytes, _MOST_STATES_A_SEQUENCE * max_seqs))
    blocks = (kv_bytes - states * spec.state_bytes) // block_bytes
    if kv_bytes < least_kv_bytes(settings, spec, item_bytes):
        beside = f" beside {states} recurrent states of {spec.state_bytes / MIB:.3g} MiB" if states else ""
        raise StartupError(
            f"no memory is left for the KV cache{beside}; raise --kv-cache-memory or --gpu-memory-utilization"
        )
    return layout.size(settings.block_size, blocks, states, max_tokens)


def context_length(settings: LlmSettings, max_positions: int, kv_tokens: int) -> int:
    """The most tokens in a sequence. It is never more than `kv_tokens`, the longest that the cache holds."""
    asked = settings.max_model_len
    if asked and asked > max_positions:
        raise StartupError(f"--max-model-len {asked} is more than the model's {max_positions} positions")
    if asked and asked > kv_tokens:
        raise StartupError(
            f"--max-model-len {asked} is more than the KV cache's {kv_tokens} tokens; raise --kv-cache-memory"
        )
    return asked or min(max_positions, kv_tokens)


@contextlib.contextmanager
def _room_for_graphs(settings: LlmSettings, decoder: Decoder) -> Iterator[None]:
    """Holds as much memory as the CUDA graphs will, which cannot be recorded before the KV cache exists."""
    room = torch.empty(_graph_bytes(settings, decoder), dtype=torch.uint8, device=decoder.kernels.device)
    yield
    del room
    torch.cuda.empty_cache()


def _graph_bytes(settings: LlmSettings, decoder: Decoder) -> int:
    """They share a pool for their activations, for which twice the largest one's peak allows some fragmentation."""
    if settings.enforce_eager or not decoder.kernels.replays:
        return 0
    max_tokens, max_seqs = step_limits(settings, on_cpu=False)
    sizes = graph_sizes(decoder.cache_spec, max_seqs, max_tokens)
    runner, inputs = _trial(settings, decoder, StepShape(sizes[0], 1))
    device = decoder.kernels.device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    runner.hidden_states(inputs)
    pool_bytes = 2 * (torch.cuda.max_memory_allocated(device) - before)
    num_kinds = (1 + bool(decoder.adapters.numbers)) * (1 + bool(decoder.cache_spec.cross_layers))
    return pool_bytes + num_kinds * len(sizes) * GRAPH_BYTES


def _run_largest_step(settings: LlmSettings, decoder: Decoder) -> None:
    """Raises torch's peak of reserved memory to what serving will need."""
    max_tokens, max_seqs = largest_step(settings, decoder.cache_spec)
    length = min(-(-max_tokens // max_seqs), decoder.cache_spec.max_positions)
    everything = AllowedTokensLogitsProcessor(range(decoder.vocab_size))
    costliest = SamplerConfig(_WIDEST_NUCLEUS, prompt_token_ids=[0], top_logprobs=1, logits_processors=[everything])
    samplers = [costliest, GREEDY, *[costliest] * max_seqs]  # With a gap among them, each stage copies its rows.
    run_trial(*_trial(settings, decoder, StepShape(max_seqs, length)), samplers)


def _run_longest_contexts(settings: LlmSettings, decoder: Decoder) -> None:
    """Likewise for attention that copies keys: the end of the longest prompt, and a full batch of decodes."""
    spec = decoder.cache_spec
    max_tokens, max_seqs = largest_step(settings, spec)
    free_bytes, _ = torch.cuda.mem_get_info(decoder.kernels.device)
    most_cached = max(1, free_bytes // spec.token_bytes(decoder.kernels.kv_dtype.itemsize))
    context = min(settings.max_model_len or most_cached, spec.max_positions)
    chunk = min(max_tokens, context, _LONG_TRIAL_TOKENS)
    for shape in (StepShape(1, chunk, context - chunk), StepShape(max_seqs, 1, min(context, _WIDE_TRIAL_CONTEXT) - 1)):
        run_trial(*_trial(settings, decoder, shape))


def _trial(settings: LlmSettings, decoder: Decoder, shape: StepShape) -> tuple[ModelRunner, list[ChunkInput]]:
    """A step in which every token passes through every layer and an adapter. Its sequences share a few blocks."""
    runner = ModelRunner(decoder, shape.num_new_tokens // settings.block_size + 2, settings.block_size, total_states=1)
    inputs = trial_inputs(runner, shape._replace(adapter=min(decoder.adapters.numbers, default=0)))
    return runner, [each._replace(chunk=each.chunk._replace(to_score=[PromptToken(1, 0)])) for each in inputs]


def _left_on_gpu(device: torch.device, settings: LlmSettings, encoder_bytes: Mapping[str, int]) -> int:
    """This cache's part of the card's share, less this service's peak and what encoders and other models hold."""
    free, total = torch.cuda.mem_get_info(device)
    encoders = encoder_bytes.get(str(torch.cuda.get_device_properties(device).uuid), 0)
    used = torch.cuda.max_memory_reserved(device) + outside_torch_bytes(settings)
    if encoders:
        used += encoders + CUDA_CONTEXT_BYTES
    left = settings.gpu_memory_utilization * total - used - settings.gpu_memory_reserved
    return int(min(left * settings.kv_cache_share, free - CUDA_CONTEXT_BYTES))
