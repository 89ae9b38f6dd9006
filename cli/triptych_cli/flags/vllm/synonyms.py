"""vLLM's other names for flags."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from triptych_cli.flags.fields import switch
from triptych_cli.flags.vllm.rules import Takes


class Synonym(NamedTuple):
    """A flag that stands for a setting, or for one key within it."""

    setting: str
    keys: tuple[str, ...] = ()
    takes: Takes = Takes.ONE
    convert: Callable[[str], str | None] = str  # Gives the setting's text, or None to leave it unset.


def _with_binary_capitals(size: str) -> str:
    """In vLLM, 4G is 4 GiB and 4g is 4 GB."""
    return re.sub(r"(?<=[KMGT])$", "iB", size)


def _no_media(text: str) -> str | None:
    return json.dumps({"image": 0, "audio": 0, "video": 0}) if switch(text) else None


SYNONYMS = {
    "device_memory_utilization": Synonym("gpu_memory_utilization"),
    "kv_cache_memory_bytes": Synonym("kv_cache_memory", convert=_with_binary_capitals),
    "language_model_only": Synonym("limit_mm_per_prompt", takes=Takes.NOTHING, convert=_no_media),
    "ngram_prompt_lookup_max": Synonym("speculative_config", ("prompt_lookup_max",)),
    "ngram_prompt_lookup_min": Synonym("speculative_config", ("prompt_lookup_min",)),
    "num_speculative_tokens": Synonym("speculative_config", ("num_speculative_tokens",)),
    "rope_scaling": Synonym("hf_overrides", ("rope_scaling",)),
    "rope_theta": Synonym("hf_overrides", ("rope_theta",)),
    "shutdown_timeout": Synonym("drain_timeout", convert=lambda seconds: "0.001" if seconds == "0" else seconds),
    "spec_method": Synonym("speculative_config", ("method",)),
    "spec_model": Synonym("speculative_config", ("model",)),
    "spec_tokens": Synonym("speculative_config", ("num_speculative_tokens",)),
    "speculative_model": Synonym("speculative_config", ("model",)),
}

SHORT = {
    "-q": "quantization",
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-r": "node_rank",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-asc": "api_server_count",
    "-O": "compilation_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-sc": "speculative_config",
    "-dc": "diffusion_config",
}
