"""The registry of towers, by architecture."""

from collections.abc import Callable
from typing import Any

from triptych_encoder.towers.base import Abandoned, Tile, Tower
from triptych_encoder.towers.idefics3 import Idefics3Tower
from triptych_encoder.towers.mllama import MllamaTower
from triptych_encoder.towers.qwen_vl import Qwen2VlTower, Qwen3VlTower, Qwen25VlTower
from triptych_encoder.towers.whisper import Qwen2AudioTower, WhisperTower
from triptych_kernels import Kernels
from triptych_kernels.weights import Weights

__all__ = ["TOWERS", "Abandoned", "Tile", "Tower"]

# Each is given the transformers config and the family's processor.
TOWERS: dict[str, Callable[[Any, Any, Weights, Kernels], Tower]] = {
    "Idefics3ForConditionalGeneration": Idefics3Tower,
    "Qwen2VLForConditionalGeneration": Qwen2VlTower,
    "Qwen2_5_VLForConditionalGeneration": Qwen25VlTower,
    "Qwen3VLForConditionalGeneration": Qwen3VlTower,
    "Qwen2AudioForConditionalGeneration": Qwen2AudioTower,
    "MllamaForConditionalGeneration": MllamaTower,
    "WhisperForConditionalGeneration": WhisperTower,
}
