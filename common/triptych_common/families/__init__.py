"""The registry of model families."""

from triptych_common.checkpoint import Checkpoint
from triptych_common.errors import StartupError
from triptych_common.families.base import Family, MediaRules
from triptych_common.families.idefics3 import Idefics3Rules

__all__ = ["FAMILIES", "Family", "MediaRules", "family_of"]

FAMILIES = {
    "Idefics3ForConditionalGeneration": Family("model.text_model.", Idefics3Rules),
    "LlamaForCausalLM": Family("model."),
    "Qwen2ForCausalLM": Family("model."),
}


def family_of(checkpoint: Checkpoint) -> Family:
    if checkpoint.architecture not in FAMILIES:
        raise StartupError(
            f"{checkpoint.name} has the architecture {checkpoint.architecture}; supported: {', '.join(FAMILIES)}"
        )
    if "quantization_config" in checkpoint.config:
        raise StartupError(f"{checkpoint.name} is quantized; only float checkpoints are supported")
    return FAMILIES[checkpoint.architecture]
