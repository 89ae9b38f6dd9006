"""A plan as text."""

from typing import Any

from triptych_cli.plan.settings import PlanSettings
from triptych_llm.serving.capacity.planning.advice import amount

Plan = dict[str, Any]

_LIMIT_NAMES = {
    "kv_cache": "the KV cache",
    "max_num_seqs": "--max-num-seqs",
    "max_model_len": "the context length",
    "max_mm_tokens": "--max-mm-tokens",
    "weights": "the weights, which leave no memory for a KV cache",
}
_COLUMNS = {
    "decoder": "decoder_weight_bytes",
    "encoder": "tower_weight_bytes",
    "adapters": "adapter_bytes",
    "working": "working_bytes",
    "KV cache": "kv_cache_bytes",
    "in all": "total_bytes",
}


def table(plan: Plan, wanted: PlanSettings, wanted_len: int | None) -> str:
    """One line for each fact that applies, and below them one for each device if there are several.

    `wanted_len` is --max-model-len.
    """
    facts = {**_memory(plan, wanted_len), **_requests(plan, wanted)}
    lines = [f"{name:16}{text}" for name, text in facts.items() if text]
    return "\n".join([*lines, "", *_devices(plan["devices"])] if len(plan["devices"]) > 1 else lines)


def _memory(plan: Plan, wanted_len: int | None) -> dict[str, str]:
    each = " on each rank" if plan["tensor_parallel_size"] > 1 else ""
    fullest = each and " on the fullest device"
    rounded = f" of {plan['kv_cache_dtype']}" if plan["kv_cache_dtype"] != plan["dtype"] else ""
    weights = f"{amount(plan['decoder_weight_bytes'])} decoder{each}"
    if plan["tower_weight_bytes"]:
        weights += f", {amount(plan['tower_weight_bytes'])} encoder"
    if plan["quantization"]:
        weights += f" ({plan['quantization']})"
    return {
        "card": plan["gpu"]
        and f"{plan['gpu']}, {amount(plan['gpu_memory_bytes'])}: {plan['kernels']} kernels in {plan['dtype']}",
        "weights": weights,
        "experts": plan["experts"] and _experts(plan["experts"]),
        "adapters": plan["adapters"] and f"{amount(plan['adapter_bytes'])}{fullest}, for {_adapters(plan)}",
        "working memory": plan["working_bytes"] and f"{amount(plan['working_bytes'])}{fullest}, estimated",
        "KV cost": _kv_cost(plan) + (each and f",{each}"),
        "KV cache": f"{amount(plan['kv_cache_bytes'])}{rounded}{each}: {_kv_cache(plan)}",
        "context": plan["weights_fit"] and _context(plan, wanted_len),
    }


def _experts(experts: dict[str, int]) -> str:
    held = f"all {experts['per_layer']} of each layer are held, and a token uses {experts['per_token']}"
    return f"{amount(experts['weight_bytes'])} of the decoder: {held}"


def _kv_cost(plan: Plan) -> str:
    lasting_bytes = plan["kv_bytes_per_token"] - sum(window["kv_bytes_per_token"] for window in plan["windows"])
    costs = [f"{amount(lasting_bytes)} a token"] if lasting_bytes else []
    for window in plan["windows"]:
        which = f"{'more ' if costs else ''}for each of a request's last {window['tokens']} tokens"
        costs.append(f"{amount(window['kv_bytes_per_token'])} {which} (a sliding window)")
    if state := plan["recurrent_state"]:
        costs.append(f"{amount(state['bytes'])} of recurrent state for a request of any length")
    if embedding_bytes := plan["kv_bytes_per_cross_attention_row"]:
        costs.append(f"{amount(embedding_bytes)} an encoder embedding")
    return ", ".join(costs)


def _kv_cache(plan: Plan) -> str:
    """Where there are windows, a number of tokens would say little."""
    blocks = f"{plan['kv_cache_blocks']} blocks"
    text = (
        f"{blocks} of {amount(plan['kv_block_bytes'])}"
        if plan["windows"]
        else f"{blocks}, {plan['kv_cache_tokens']} tokens"
    )
    if (state := plan["recurrent_state"]) and state["slots"]:
        snapshots = state["slots"] - state["max_requests"]
        text += f"; states for {state['max_requests']} requests, and {snapshots} more for the prefix cache"
    return text


def _context(plan: Plan, wanted_len: int | None) -> str:
    tokens = f"{plan['max_model_len']} tokens"
    if wanted_len or plan["max_model_len"] == plan["max_positions"]:
        return tokens
    return f"{tokens}, the longest request that the cache holds; the model takes {plan['max_positions']}"


def _adapters(plan: Plan) -> str:
    if rank := plan["assumed_adapter_rank"]:
        return f"{plan['adapters']} of rank {rank}, assumed to adapt every layer"
    return f"the {plan['adapters']} given"


def _requests(plan: Plan, wanted: PlanSettings) -> dict[str, str]:
    video = plan["video"]
    estimate = plan["estimate"]
    tokens = f"{wanted.prompt_tokens} text + {plan['encoder_tokens']} media + {plan['output_tokens']} output tokens"
    count = plan["max_concurrent_requests"]
    is_cut = 0 < plan["audio_seconds"] < wanted.audio_seconds - 1
    return {
        "video": video and f"{video['frames']} frames of {video['width']}x{video['height']}",
        "audio": is_cut and f"heard {plan['audio_seconds']:g} s at a time, and a request is planned as one such window",
        "a request": f"{tokens}: {_held(plan)}, so the cache holds {plan['kv_cache_requests']}",
        "at once": f"{count}, limited by {_limit(plan)}",
        "to fit more": _narrower_kv_caches(plan),
        "beyond that": plan["weights_fit"] and f"{plan['max_queued_requests']} wait, and more get a 429",
        "a step reads": estimate and _weights_read(estimate, count),
        "speed": estimate and _speed(estimate, count),
    }


def _held(plan: Plan) -> str:
    blocks = f"{plan['blocks_per_request']} blocks"
    if plan["blocks_per_prompt"] > plan["blocks_per_request"]:
        blocks += f" ({plan['blocks_per_prompt']} during its prompt)"
    return f"{blocks} and a state" if plan["recurrent_state"] else blocks


def _limit(plan: Plan) -> str:
    state = plan["recurrent_state"]
    if state and plan["limited_by"] == "kv_cache" and plan["max_concurrent_requests"] == state["max_requests"]:
        return "the KV cache's recurrent states"
    return _LIMIT_NAMES[plan["limited_by"]]


def _narrower_kv_caches(plan: Plan) -> str:
    gains = [
        f"{each['max_concurrent_requests']} with --kv-cache-dtype {each['kv_cache_dtype']}"
        for each in plan["narrower_kv_caches"]
    ]
    return ", ".join(gains)


def _weights_read(estimate: dict[str, Any], count: int) -> str:
    alone = amount(estimate["weight_bytes_read_alone"])
    full = amount(estimate["weight_bytes_read"])
    return f"{alone} of those weights" + ("" if alone == full else f" for a request alone, {full} with {count} at once")


def _speed(estimate: dict[str, Any], count: int) -> str:
    alone, full = (_two_digits(estimate[f"tokens_per_second_{case}"]) for case in ("alone", "per_request"))
    lines = [f"a decode step gives about {alone} tokens/s for one request, and {full} each with {count} at once"]
    if total := estimate["output_tokens_per_second"]:
        lines.append(f"with their prompts, about {_two_digits(total)} output tokens/s in all")
    return f"\n{'':16}".join([*lines, f"({estimate['note']})"])


def _two_digits(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}"


def _devices(devices: list[dict[str, Any]]) -> list[str]:
    """Columns that are empty throughout are left out."""
    columns = {title: key for title, key in _COLUMNS.items() if any(device[key] for device in devices)}
    has_nodes = any(device["node"] for device in devices)
    lines = [
        f"{'rank':6}{'device':10}" + ("node  " if has_nodes else "") + "".join(f"{title:>12}" for title in columns)
    ]
    for device in devices:
        place = f"{'-' if device['rank'] is None else device['rank']:<6}{device['device']:10}"
        place += f"{device['node']:<6}" if has_nodes else ""
        lines.append(place + "".join(f"{amount(device[key]) if device[key] else '-':>12}" for key in columns.values()))
    return lines
