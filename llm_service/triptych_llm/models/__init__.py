"""Decoders, written against the kernel interface."""

from collections.abc import Callable
from typing import Any

from triptych_kernels import Kernels
from triptych_kernels.weights import Weights
from triptych_llm.models.base import Decoder
from triptych_llm.models.llama import LlamaDecoder
from triptych_llm.models.mllama import MllamaDecoder
from triptych_llm.models.whisper import WhisperDecoder

__all__ = ["Decoder", "load_decoder"]

_CROSS_ATTENDING: dict[str, Callable[[Any, Weights, Kernels], Decoder]] = {
    "mllama": MllamaDecoder,
    "whisper": WhisperDecoder,
}


def load_decoder(config: Any, weights: Weights, kernels: Kernels) -> Decoder:
    """`config` is the checkpoint's whole transformers config."""
    return _CROSS_ATTENDING.get(config.model_type, LlamaDecoder)(config, weights, kernels)
