"""How large the KV cache and a step may be."""

from collections.abc import Mapping

import torch

from triptych_common.errors import StartupError
from triptych_common.settings import GIB, MIB, LlmSettings
from triptych_llm.models import Decoder
from triptych_llm.request import SamplingParams
from triptych_llm.scheduler.scheduler import Limits
from triptych_llm.worker.model_runner import ModelRunner, Piece
from triptych_llm.worker.sampler import SamplerState, sample

CPU_KV_BYTES = 2 * GIB
CUDA_CONTEXT_BYTES = 768 * MIB  # An allowance for what each process takes outside torch's allocator.


def step_limits(settings: LlmSettings, on_cpu: bool) -> tuple[int, int]:
    """Tokens and sequences. On a CPU, 256 tokens are as efficient as more, and pause other streams less."""
    max_tokens = settings.max_num_batched_tokens or (256 if on_cpu else 4096)
    return max_tokens, min(settings.max_num_seqs or (64 if on_cpu else 256), max_tokens)


def plan_limits(settings: LlmSettings, decoder: Decoder, encoder_bytes: Mapping[str, int]) -> Limits:
    """Runs the decoder once, which also compiles its kernels. `encoder_bytes` is by GPU UUID."""
    device = decoder.kernels.device
    on_cpu = device.type == "cpu"
    max_tokens, max_seqs = step_limits(settings, on_cpu)
    _trial_step(decoder, settings.block_size, *((2, 1) if on_cpu else (max_tokens, max_seqs)))
    kv_bytes = settings.kv_cache_memory
    if kv_bytes is None:
        kv_bytes = CPU_KV_BYTES if on_cpu else _left_on_gpu(device, settings.gpu_memory_utilization, encoder_bytes)
    blocks = kv_bytes // (decoder.shape.token_bytes(decoder.kernels.dtype.itemsize) * settings.block_size)
    if blocks < 1:
        raise StartupError("no memory is left for the KV cache; raise --kv-cache-memory or --gpu-memory-utilization")
    return Limits(blocks, settings.block_size, max_seqs, max_tokens, settings.enable_prefix_caching)


def context_length(settings: LlmSettings, max_positions: int, kv_tokens: int) -> int:
    """Never more than the cache holds, so that any accepted request can run."""
    asked = settings.max_model_len
    if asked and asked > max_positions:
        raise StartupError(f"--max-model-len {asked} is more than the model's {max_positions} positions")
    if asked and asked > kv_tokens:
        raise StartupError(
            f"--max-model-len {asked} is more than the KV cache's {kv_tokens} tokens; raise --kv-cache-memory"
        )
    return asked or min(max_positions, kv_tokens)


def _trial_step(decoder: Decoder, block_size: int, tokens: int, sequences: int) -> None:
    length = min(-(-tokens // sequences), decoder.shape.max_positions)
    blocks = range(-(-length // block_size))  # All write the same values, so they can share.
    logits = ModelRunner(decoder, len(blocks), block_size).execute([Piece(0, [0] * length, blocks, (), True)] * sequences)
    sample(logits, [SamplerState(SamplingParams(top_p=0.99), ())] * sequences, [()] * sequences)


def _left_on_gpu(device: torch.device, share: float, encoder_bytes: Mapping[str, int]) -> int:
    """The share of the card, less this service's peak and that of encoders on the same card."""
    free, total = torch.cuda.mem_get_info(device)
    encoders = encoder_bytes.get(str(torch.cuda.get_device_properties(device).uuid), 0)
    used = torch.cuda.max_memory_reserved(device) + encoders + CUDA_CONTEXT_BYTES * (2 if encoders else 1)
    return int(min(share * total - used, free - CUDA_CONTEXT_BYTES))
