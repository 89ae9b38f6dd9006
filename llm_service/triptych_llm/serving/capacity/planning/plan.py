"""The capacity that a config promises, with no weights and no device."""

import dataclasses
from collections import Counter
from typing import Any

import torch

from triptych_common.errors import StartupError
from triptych_common.media import SAMPLE_RATE
from triptych_common.models.families import MediaProcessor
from triptych_common.settings.parsers import ENDLESS
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.layers.block_layout import BlockLayout
from triptych_llm.ranks.placement import CPU
from triptych_llm.serving.capacity.experts import DENSE
from triptych_llm.serving.capacity.fit import Fit, Workload, fit_workload
from triptych_llm.serving.capacity.planning import speed
from triptych_llm.serving.capacity.planning.advice import either, remedies_for_context
from triptych_llm.serving.capacity.planning.cards import Card
from triptych_llm.serving.capacity.planning.memory import DeviceMemory, MemoryPlan
from triptych_llm.serving.capacity.planning.weights import rank_weights, total_bytes
from triptych_llm.worker.sizing import context_length, step_limits


def plan(memory: MemoryPlan, card: Card | None, processor: MediaProcessor | None, workload: Workload) -> dict[str, Any]:
    """What `triptych plan` prints. Its keys are released. Bytes are those of one device: the fullest rank's."""
    settings = memory.settings
    spec = memory.spec
    fit = _fit(memory, processor, workload)
    return {
        "max_concurrent_requests": fit.requests,
        "limited_by": fit.limited_by,
        "kv_cache_tokens": memory.cache.num_tokens,
        "kv_cache_blocks": memory.cache.total_blocks,
        "kv_cache_bytes": memory.kv_bytes,
        "kv_cache_dtype": _name(memory.kv_dtype),
        "narrower_kv_caches": _narrower_kv_caches(memory, processor, workload, fit.requests),
        "kv_block_bytes": memory.block_bytes,
        "kv_cache_requests": 0.0 if memory.overfull else round(fit.cache_requests, 2),
        "blocks_per_request": fit.blocks,
        "blocks_per_prompt": fit.prompt_blocks,
        "encoder_tokens": fit.encoder_tokens,
        "output_tokens": fit.output_tokens,
        "kv_bytes_per_token": memory.token_bytes,
        "kv_bytes_per_cross_attention_row": memory.token_bytes // spec.cross_packing if spec.cross_layers else 0,
        "windows": _windows(memory),
        "recurrent_state": _recurrent_state(memory),
        "experts": _experts(memory),
        "decoder_weight_bytes": memory.fullest.decoder_weight_bytes,
        "tower_weight_bytes": sum(each.tower_weight_bytes for each in memory.devices),
        "adapter_bytes": memory.fullest.adapter_bytes,
        "working_bytes": memory.fullest.working_bytes,
        "max_model_len": planned_context(memory),
        "max_positions": spec.max_positions,
        "max_queued_requests": settings.max_num_queued_reqs,
        "weights_fit": not memory.overfull,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "smallest_tensor_parallel_size": memory.smallest_parallel_size(),
        "gpu": card and card.name,
        "gpu_memory_bytes": memory.hardware.memory_bytes,
        "kernels": memory.backend.name,
        "dtype": _name(memory.backend.dtype),
        "quantization": memory.model.quantization.method if memory.model.quantization else settings.quantization,
        "adapters": memory.adapters.count,
        "assumed_adapter_rank": memory.adapters.assumed_rank,
        "devices": [_device(each, memory.kv_bytes) for each in memory.devices],
        "video": _video(fit),
        "audio_seconds": sum(size.samples for size in fit.sizes) / SAMPLE_RATE,
        "estimate": _estimate(memory, card, fit, workload.output_tokens > 0) if card and fit.requests else None,
    }


def _fit(memory: MemoryPlan, processor: MediaProcessor | None, workload: Workload) -> Fit:
    settings = memory.settings
    _, max_seqs = step_limits(settings, on_cpu=settings.device == CPU)
    # With no cache at all, a request is still shown at its own size, and not shrunk to fit one.
    cache = dataclasses.replace(memory.cache, total_blocks=ENDLESS) if memory.overfull else memory.cache
    limits = PromptLimits.of(settings, memory.spec, planned_context(memory), cache)
    fit = fit_workload(workload, processor, limits, max_seqs)
    return fit._replace(requests=0, limited_by="weights") if memory.overfull else fit


def _narrower_kv_caches(
    memory: MemoryPlan, processor: MediaProcessor | None, workload: Workload, requests: int
) -> list[dict[str, Any]]:
    """Each narrower type with which more requests would fit than with any wider one."""
    gains = []
    for narrower in memory.with_narrower_caches():
        if (more := _fit(narrower, processor, workload).requests) > requests:
            gains.append({"kv_cache_dtype": _name(narrower.kv_dtype), "max_concurrent_requests": more})
            requests = more
    return gains


def _name(dtype: torch.dtype) -> str:
    """As the flags have it."""
    return "fp8" if dtype == torch.float8_e4m3fn else str(dtype).removeprefix("torch.")


def planned_context(memory: MemoryPlan) -> int:
    """Raises StartupError, with what would help, if --max-model-len is more than the cache holds."""
    positions = memory.spec.max_positions
    try:
        return context_length(memory.settings, positions, memory.cache.longest_sequence() or positions)
    except StartupError as error:
        if (memory.settings.max_model_len or 0) <= positions and (remedies := remedies_for_context(memory)):
            raise StartupError(f"{error}, or use {either(remedies)}") from None
        raise


def _windows(memory: MemoryPlan) -> list[dict[str, int]]:
    """The parts of a token's bytes that are freed once it has left a window."""
    token_bytes = Counter[int]()
    for placement in BlockLayout(memory.spec).placements.values():
        if window := memory.cache.tables[placement.table].window:
            own = dataclasses.replace(memory.spec, layers=placement.layers)
            token_bytes[window] += own.token_bytes(memory.kv_dtype.itemsize)
    return [{"tokens": window, "kv_bytes_per_token": each} for window, each in token_bytes.items()]


def _recurrent_state(memory: MemoryPlan) -> dict[str, int] | None:
    if not (state_bytes := memory.spec.state_bytes):
        return None
    cache = memory.cache
    return {"bytes": state_bytes, "slots": cache.total_states, "max_requests": cache.max_stateful_sequences}


def _experts(memory: MemoryPlan) -> dict[str, int] | None:
    if (experts := memory.model.experts) == DENSE:
        return None
    weights = rank_weights(memory.model, memory.settings, memory.backend, memory.fullest.rank or 0)
    weight_bytes = total_bytes(weight for weight in weights if weight.part.experts != DENSE)
    return {"per_layer": experts.num_experts, "per_token": experts.per_token, "weight_bytes": weight_bytes}


def _device(device: DeviceMemory, rank_kv_bytes: int) -> dict[str, Any]:
    kv_bytes = 0 if device.rank is None else rank_kv_bytes
    return dataclasses.asdict(device) | {"kv_cache_bytes": kv_bytes, "total_bytes": device.fixed_bytes + kv_bytes}


def _video(fit: Fit) -> dict[str, int] | None:
    """As the model sees it."""
    return next(({"frames": s.frames, "width": s.width, "height": s.height} for s in fit.sizes if s.frames), None)


def _estimate(memory: MemoryPlan, card: Card, fit: Fit, has_answers: bool) -> dict[str, Any]:
    request = speed.Decoding(fit.sequence_tokens + fit.output_tokens / 2, fit.cross_embeddings)
    times = speed.CardTimes(memory, card, request)
    step_s = times.decode_seconds(fit.requests)
    request_s = times.prompt_seconds(fit.sequence_tokens) + fit.output_tokens * step_s / fit.requests  # Of the card.
    return {
        "tokens_per_second_alone": round(1 / times.decode_seconds(1), 1),
        "tokens_per_second_per_request": round(1 / step_s, 1),
        "output_tokens_per_second": round(fit.output_tokens / request_s, 1) if has_answers else None,
        "weight_bytes_read_alone": times.weight_bytes(1),
        "weight_bytes_read": times.weight_bytes(fit.requests),
        "note": speed.NOTE,
    }
