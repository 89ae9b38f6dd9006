"""Tiny Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

from pathlib import Path
from typing import Any

from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from triptych_cli.tiny.files import random_tensors, write_json, write_shards
from triptych_cli.tiny.templates import QWEN2_VL_TEMPLATE, QWEN3_VL_TEMPLATE
from triptych_cli.tiny.text import DECODER_SIZES
from triptych_cli.tiny.vocabulary import VOCAB_PADDING, write_qwen_tokenizer

_MIN_TOKENS = 4
_MAX_TOKENS = 256
_MAX_VIDEO_TOKENS = 512
_WIDTH = DECODER_SIZES["hidden_size"]
MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "vision_token_id": "<|vision_pad|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
QWEN3_VISION = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 48,
    "in_channels": 3,
    "intermediate_size": 72,
    "num_heads": 2,
    "num_position_embeddings": 36,
    "out_hidden_size": _WIDTH,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}


def write_qwen2_vl(folder: Path, seed: int) -> None:
    vision = {"depth": 2, "embed_dim": 48, "mlp_ratio": 2, "hidden_size": _WIDTH}
    _write_flat(folder, seed, "Qwen2VL", "qwen2_vl", vision, tied=True)


def write_qwen2_5_vl(folder: Path, seed: int) -> None:
    vision = {
        "depth": 4,
        "hidden_act": "silu",
        "hidden_size": 48,
        "intermediate_size": 76,
        "out_hidden_size": _WIDTH,
        "window_size": 84,
        "fullatt_block_indexes": [1, 3],
        "tokens_per_second": 2,
    }
    _write_flat(folder, seed, "Qwen2_5_VL", "qwen2_5_vl", vision, tied=False)


def write_qwen3_vl(folder: Path, seed: int) -> None:
    text, markers = _write_text_files(folder, QWEN3_VL_TEMPLATE)
    del markers["vision_token_id"]
    text |= {
        "model_type": "qwen3_vl_text",
        "attention_bias": False,
        "dtype": "bfloat16",
        "head_dim": 32,
        "num_hidden_layers": 4,
        "rope_scaling": {"mrope_interleaved": True, "mrope_section": [6, 5, 5], "rope_type": "default"},
    }
    vision = QWEN3_VISION | {"model_type": "qwen3_vl", "deepstack_visual_indexes": [0, 2, 3], "depth": 5}
    config = {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": True,
    }
    write_json(folder, config=config | markers)
    write_qwen3_processor(folder)
    write_shards(folder, random_tensors(folder, seed, {}))


def write_qwen3_processor(folder: Path) -> None:
    patches = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    images = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": _MIN_TOKENS * 32**2, "longest_edge": _MAX_TOKENS * 32**2},
    }
    videos = {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": _MIN_TOKENS * 32**2, "longest_edge": _MAX_VIDEO_TOKENS * 2 * 32**2},
    }
    write_json(folder, preprocessor_config=patches | images, video_preprocessor_config=patches | videos)


def _write_flat(folder: Path, seed: int, name: str, model_type: str, vision: dict[str, Any], tied: bool) -> None:
    """Writes Qwen2-VL or Qwen2.5-VL, whose configs have the decoder's settings at the top level."""
    text, markers = _write_text_files(folder, QWEN2_VL_TEMPLATE)
    patches = {"patch_size": 14, "temporal_patch_size": 2}
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "max_window_layers": text["num_hidden_layers"],
        "sliding_window": 32,  # Set but switched off, as in the releases.
        "use_sliding_window": False,
        "tie_word_embeddings": tied,
        "torch_dtype": "bfloat16",
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "vision_config": vision
        | patches
        | {"num_heads": 2, "in_chans": 3, "spatial_merge_size": 2, "spatial_patch_size": 14},
    }
    images = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": f"{name}Processor",
        "min_pixels": _MIN_TOKENS * 28**2,
        "max_pixels": _MAX_TOKENS * 28**2,
        "merge_size": 2,
        "image_mean": OPENAI_CLIP_MEAN,
        "image_std": OPENAI_CLIP_STD,
    }
    write_json(folder, config=config | text | markers, preprocessor_config=images | patches)
    write_shards(folder, random_tensors(folder, seed, {"model.language_model.": "model.", "model.visual.": "visual."}))


def _write_text_files(folder: Path, template: str) -> tuple[dict[str, Any], dict[str, int]]:
    """Writes the tokenizer, template and generation config. Returns the decoder's config and the markers' ids."""
    ids = write_qwen_tokenizer(folder, list(MARKERS.values()))
    end_of_text = ids["<|endoftext|>"]
    end_of_turn = ids["<|im_end|>"]
    generation = {"bos_token_id": end_of_text, "pad_token_id": end_of_text, "eos_token_id": [end_of_turn, end_of_text]}
    write_json(folder, generation_config=generation, chat_template={"chat_template": template})
    text = {
        "vocab_size": len(ids) + VOCAB_PADDING,
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_turn,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 200.0,  # With the releases' million, 2-D positions would hardly rotate so short a head.
    }
    return DECODER_SIZES | text, {key: ids[token] for key, token in MARKERS.items()}
