"""The capacity that a config promises, with no weights and no device."""

import dataclasses
from typing import Any

from triptych_common.errors import StartupError
from triptych_common.models.families import MediaProcessor
from triptych_common.settings.parsers import ENDLESS
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.ranks.placement import CPU
from triptych_llm.serving.capacity.fit import Fit, Workload, fit_workload
from triptych_llm.serving.capacity.planning import speed
from triptych_llm.serving.capacity.planning.cards import Card
from triptych_llm.serving.capacity.planning.memory import DeviceMemory, MemoryPlan
from triptych_llm.worker.sizing import context_length, step_limits


def plan(memory: MemoryPlan, card: Card | None, processor: MediaProcessor | None, workload: Workload) -> dict[str, Any]:
    """What `triptych plan` prints. Its keys are released. Bytes are those of one device: the fullest rank's."""
    settings = memory.settings
    spec = memory.spec
    kv_tokens = memory.blocks * settings.block_size
    kv_bytes = memory.blocks * memory.block_bytes + memory.cache.total_states * spec.state_bytes
    context = _context_length(memory)
    _, max_seqs = step_limits(settings, on_cpu=settings.device == CPU)
    # With no cache at all, a request is still shown at its own size, and not shrunk to fit one.
    cache = dataclasses.replace(memory.cache, total_blocks=ENDLESS) if memory.overfull else memory.cache
    limits = PromptLimits.of(settings, spec, context, cache)
    fit = fit_workload(workload, processor, limits, max_seqs)
    if memory.overfull:
        fit = fit._replace(requests=0, limited_by="weights")
    return {
        "max_concurrent_requests": fit.requests,
        "limited_by": fit.limited_by,
        "kv_cache_tokens": kv_tokens,
        "kv_cache_blocks": memory.blocks,
        "kv_cache_bytes": kv_bytes,
        "kv_cache_requests": round(memory.blocks / fit.blocks, 2),
        "blocks_per_request": fit.blocks,
        "encoder_tokens": fit.encoder_tokens,
        "kv_bytes_per_token": memory.token_bytes,
        "kv_bytes_per_cross_attention_row": memory.token_bytes // spec.cross_packing if spec.cross_layers else 0,
        "decoder_weight_bytes": memory.fullest.decoder_weight_bytes,
        "tower_weight_bytes": sum(each.tower_weight_bytes for each in memory.devices),
        "adapter_bytes": memory.fullest.adapter_bytes,
        "working_bytes": memory.fullest.working_bytes,
        "max_model_len": context,
        "max_queued_requests": settings.max_num_queued_reqs,
        "weights_fit": not memory.overfull,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "smallest_tensor_parallel_size": memory.smallest_parallel_size(),
        "gpu": card and card.name,
        "gpu_memory_bytes": memory.hardware.memory_bytes,
        "kernels": memory.backend.name,
        "dtype": str(memory.backend.dtype).removeprefix("torch."),
        "quantization": memory.model.quantization.method if memory.model.quantization else settings.quantization,
        "adapters": memory.adapters.count,
        "assumed_adapter_rank": memory.adapters.assumed_rank,
        "devices": [_device(each, kv_bytes) for each in memory.devices],
        "video": _video(fit),
        "estimate": _estimate(memory, card, fit, workload) if card and fit.requests else None,
    }


def _context_length(memory: MemoryPlan) -> int:
    positions = memory.spec.max_positions
    try:
        return context_length(memory.settings, positions, memory.cache.longest_sequence() or positions)
    except StartupError as error:
        if (memory.settings.max_model_len or 0) <= positions and (size := memory.smallest_parallel_size()):
            raise StartupError(f"{error}, or use -tp {size}") from None
        raise


def _device(device: DeviceMemory, rank_kv_bytes: int) -> dict[str, Any]:
    kv_bytes = 0 if device.rank is None else rank_kv_bytes
    return dataclasses.asdict(device) | {"kv_cache_bytes": kv_bytes, "total_bytes": device.fixed_bytes + kv_bytes}


def _video(fit: Fit) -> dict[str, int] | None:
    """As the model sees it."""
    return next(({"frames": s.frames, "width": s.width, "height": s.height} for s in fit.sizes if s.frames), None)


def _estimate(memory: MemoryPlan, card: Card, fit: Fit, workload: Workload) -> dict[str, Any]:
    request = speed.Decoding(fit.sequence_tokens + workload.output_tokens / 2, fit.cross_embeddings)
    step = speed.DecodeStep(memory, card, request)
    return {
        "tokens_per_second_alone": round(1 / step.seconds(1), 1),
        "tokens_per_second_per_request": round(1 / step.seconds(fit.requests), 1),
        "note": speed.NOTE,
    }
