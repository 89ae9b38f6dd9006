"""What to tell someone whose weights or context do not fit."""

from triptych_common.settings import GIB, MIB, LlmSettings
from triptych_llm.serving.capacity.planning.memory import MemoryPlan
from triptych_llm.serving.capacity.planning.model import ModelOutline


def amount(size_bytes: float) -> str:
    """A number of bytes in the largest binary unit that it reaches, up to GiB."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (1024, "KiB")):
        if size_bytes >= unit:
            return f"{size_bytes / unit:.4g} {name}"
    return f"{size_bytes:.4g} B"


def shortage(memory: MemoryPlan) -> str | None:
    """One line on why the weights do not fit and on what would, or None if they do."""
    if not (card := memory.overfull):
        return None
    settings = memory.settings
    needs = f"{amount(card.weight_bytes)} for weights and {amount(card.working_bytes)} of working memory"
    if settings.kv_cache_memory and card.rank is not None:
        needs += f" beside the {amount(settings.kv_cache_memory)} of --kv-cache-memory"
    return (
        f"the weights do not fit with -tp {settings.tensor_parallel_size}: {card.device} needs {needs}, "
        f"and may use {amount(memory.usable_bytes or 0)}; {remedy_on_cards(memory)}"
    )


def remedy_on_cards(memory: MemoryPlan) -> str:
    if size := memory.smallest_parallel_size():
        return f"the smallest that would fit is -tp {size}"
    others = ["a larger card", *smaller_weights(memory.model, memory.settings)]
    if memory.model.family.tower and not memory.hardware.encoder_device:
        others.append("another --encoder-device")
    if memory.settings.kv_cache_memory:
        others.append("a lower --kv-cache-memory")
    elif memory.settings.gpu_memory_utilization < 1:
        others.append("a higher --gpu-memory-utilization")
    if memory.settings.max_model_len:
        others.append("a lower --max-model-len")
        if memory.with_narrower_caches():
            others.append("a narrower --kv-cache-dtype")
    return f"no -tp would fit, of which the largest is {memory.model.parallel_sizes[-1]}; try {either(others)}"


def remedies_for_context(memory: MemoryPlan) -> list[str]:
    """The flags with each of which the cache would hold --max-model-len."""
    remedies = [f"-tp {size}"] if (size := memory.smallest_parallel_size()) else []
    for narrower in memory.with_narrower_caches():
        if narrower.cache.longest_sequence() >= (memory.settings.max_model_len or 1):
            return [f"--kv-cache-dtype {narrower.settings.kv_cache_dtype}", *remedies]
    return remedies


def smaller_weights(model: ModelOutline, settings: LlmSettings) -> list[str]:
    """The ways to make the weights smaller that are still open."""
    if model.quantization:
        return []
    return ["a 4-bit checkpoint"] if settings.quantization else ["a quantized checkpoint", "--quantization int8"]


def either(choices: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
