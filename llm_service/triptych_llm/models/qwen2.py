"""Qwen2, and the decoders of Qwen2-Audio, Qwen2-VL and Qwen2.5-VL. Their layer is Llama's, with biases."""

from typing import Any

from triptych_kernels import Heads
from triptych_llm.layers.cache_spec import CacheKind, FullAttention, SlidingWindow
from triptych_llm.layers.rotary import consecutive_axis
from triptych_llm.models.llama import Llama


class Qwen2(Llama):
    """The config may give some layers a sliding window. The released checkpoints set one, but switch it off."""

    @staticmethod
    def cache_kind(config: Any, layer: int, heads: Heads) -> CacheKind:
        layer_types = getattr(config, "layer_types", None)
        if layer_types and layer_types[layer] == "sliding_attention":
            return SlidingWindow(heads, config.sliding_window)
        return FullAttention(heads)


class Qwen2Vl(Qwen2):
    """Time, row and column each take a consecutive section of the rotary frequencies."""

    def rotary_axis(self, frequency: int) -> int:
        return consecutive_axis(frequency, self.config.rope_parameters.get("mrope_section", (16, 24, 24)))
