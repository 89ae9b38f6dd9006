"""The registry of model families."""

from collections.abc import Callable, Mapping
from typing import Any

from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.audio import Qwen2AudioProcessor, WhisperProcessor
from triptych_common.models.families.base import Expansion, Grid, MediaProcessor
from triptych_common.models.families.idefics3 import Idefics3Processor
from triptych_common.models.families.mllama import MllamaProcessor
from triptych_common.models.families.qwen_vl import Qwen2VlProcessor, Qwen3VlProcessor, Qwen25VlProcessor

__all__ = ["FAMILIES", "Expansion", "Grid", "MediaProcessor", "check_supported", "media_processor"]

FAMILIES: dict[str, Callable[[Checkpoint, Mapping[str, Any]], MediaProcessor] | None] = {
    "Idefics3ForConditionalGeneration": Idefics3Processor,
    "Qwen2VLForConditionalGeneration": Qwen2VlProcessor,
    "Qwen2_5_VLForConditionalGeneration": Qwen25VlProcessor,
    "Qwen3VLForConditionalGeneration": Qwen3VlProcessor,
    "Qwen2AudioForConditionalGeneration": Qwen2AudioProcessor,
    "MllamaForConditionalGeneration": MllamaProcessor,
    "WhisperForConditionalGeneration": WhisperProcessor,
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


def media_processor(checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None) -> MediaProcessor | None:
    """None for a model that takes only text. `overrides` is --mm-processor-kwargs."""
    check_supported(checkpoint)
    make = FAMILIES[checkpoint.architecture]
    return make(checkpoint, overrides or {}) if make else None
