"""The registry of model families."""

from collections.abc import Callable, Mapping
from typing import Any

from triptych_common.checkpoint import Checkpoint
from triptych_common.errors import StartupError
from triptych_common.families.audio import Qwen2AudioRules, WhisperRules
from triptych_common.families.base import Expansion, Grid, MediaRules
from triptych_common.families.idefics3 import Idefics3Rules
from triptych_common.families.mllama import MllamaRules
from triptych_common.families.qwen_vl import Qwen2VlRules, Qwen3VlRules, Qwen25VlRules

__all__ = ["FAMILIES", "Expansion", "Grid", "MediaRules", "check_supported", "media_rules"]

FAMILIES: dict[str, Callable[[Checkpoint, Mapping[str, Any]], MediaRules] | None] = {
    "Idefics3ForConditionalGeneration": Idefics3Rules,
    "Qwen2VLForConditionalGeneration": Qwen2VlRules,
    "Qwen2_5_VLForConditionalGeneration": Qwen25VlRules,
    "Qwen3VLForConditionalGeneration": Qwen3VlRules,
    "Qwen2AudioForConditionalGeneration": Qwen2AudioRules,
    "MllamaForConditionalGeneration": MllamaRules,
    "WhisperForConditionalGeneration": WhisperRules,
    "LlamaForCausalLM": None,
    "Qwen2ForCausalLM": None,
}


def check_supported(checkpoint: Checkpoint) -> None:
    if checkpoint.architecture not in FAMILIES:
        raise StartupError(
            f"{checkpoint.name} has the architecture {checkpoint.architecture}; supported: {', '.join(FAMILIES)}"
        )
    if "quantization_config" in checkpoint.config:
        raise StartupError(f"{checkpoint.name} is quantized; only float checkpoints are supported")


def media_rules(checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None) -> MediaRules | None:
    """None for a model that takes only text. `overrides` is --mm-processor-kwargs."""
    check_supported(checkpoint)
    make = FAMILIES[checkpoint.architecture]
    return make(checkpoint, overrides or {}) if make else None
