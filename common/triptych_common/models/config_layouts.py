"""Configs that a model's makers lay out otherwise than transformers does."""

from typing import Any

_AXES_KEYS = ("mrope_section", "mrope_interleaved", "interleaved")


def in_transformers_layout(config: dict[str, Any]) -> dict[str, Any]:
    is_nested = config.get("model_type") == "qwen3_asr" and isinstance(config.get("thinker_config"), dict)
    return _without_thinker(config) if is_nested else config


def _without_thinker(config: dict[str, Any]) -> dict[str, Any]:
    """Qwen3-ASR's makers nest its config as that of a `thinker`, which transformers does not read."""
    thinker = config["thinker_config"]
    text = thinker.get("text_config") or {}
    # Its rotation has three axes, whose positions are always equal.
    scaling = {key: value for key, value in (text.get("rope_scaling") or {}).items() if key not in _AXES_KEYS}
    return {key: value for key, value in config.items() if key != "thinker_config"} | {
        "audio_config": (thinker.get("audio_config") or {}) | {"model_type": "qwen3_asr_encoder"},
        "text_config": text | {"model_type": "qwen3", "rope_scaling": scaling or None},
        "dtype": thinker.get("dtype") or config.get("dtype"),
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }
