"""Tiny Gemma 3 and Gemma 4. Between them they have every part of every real size, and windows of a few tokens."""

import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from triptych_cli.tiny.files import random_tensors, write_json, write_shards
from triptych_cli.tiny.gemma_templates import GEMMA3_TEMPLATE, GEMMA4_TEMPLATE
from triptych_cli.tiny.general import ENCODER_SIZES, NESTED_TOWER, PIXEL_LEVELS
from triptych_cli.tiny.text import DECODER_SIZES
from triptych_cli.tiny.vocabulary import VOCAB_PADDING

_WORDS = ["\n\n\n", "▁the", "▁cat", "▁image", "▁in", "▁of", "user", "model", "thought", "call", "Describe"]
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_TEXT = DECODER_SIZES | {"num_attention_heads": 4, "head_dim": 16, "sliding_window": 20}
_GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA4_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
_GEMMA4_CONTROLS = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>', "<|video|>"]
_GEMMA4_CONTROLS += [tag for name in ("tool", "tool_call", "tool_response") for tag in (f"<|{name}>", f"<{name}|>")]

# What sets the real sizes of Gemma 4 apart.
_LIKE_E2B = {
    "layer_types": [_LOCAL, _LOCAL, _GLOBAL, _LOCAL, _GLOBAL],
    "num_key_value_heads": 1,
    "hidden_size_per_layer_input": 24,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_LIKE_31B = {
    "layer_types": [_LOCAL, _LOCAL, _GLOBAL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_LIKE_26B = _LIKE_31B | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48}


def write_gemma3(folder: Path, seed: int) -> None:
    text, ids = _gemma3_text(folder)
    vision = {"model_type": "siglip_vision_model", "image_size": 48, "patch_size": 4, "vision_use_head": False}
    config = {
        "model_type": "gemma3",
        "text_config": text,
        "vision_config": ENCODER_SIZES | vision,
        "mm_tokens_per_image": 36,
        **{f"{name}_index": ids[token] for name, token in _GEMMA3_TOKENS.items()},
    }
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 36}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}, "resample": 2}
    unset = {"do_pan_and_scan": None, "pan_and_scan_min_crop_size": None}
    write_json(folder, processor_config=processor, preprocessor_config=processor | images | unset | PIXEL_LEVELS)
    _write_model(folder, seed, "Gemma3ForConditionalGeneration", config, NESTED_TOWER)


def write_gemma3_text(folder: Path, seed: int) -> None:
    _write_model(folder, seed, "Gemma3ForCausalLM", _gemma3_text(folder)[0])


def write_gemma4(folder: Path, seed: int) -> None:
    audio = ENCODER_SIZES | {"num_hidden_layers": 2, "subsampling_conv_channels": [16, 8], "output_proj_dims": 40}
    _write_gemma4(folder, seed, _LIKE_E2B, {"use_clipped_linears": True}, audio)


def write_gemma4_moe(folder: Path, seed: int) -> None:
    _write_gemma4(folder, seed, _LIKE_26B, {"standardize": True}, audio=None)


def write_gemma4_text(folder: Path, seed: int) -> None:
    _write_model(folder, seed, "Gemma4ForCausalLM", _gemma4_text(folder, _LIKE_31B)[0])


def _gemma3_text(folder: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Writes the tokenizer, and gives the decoder's config and every token's id."""
    controls = ["<start_of_turn>", "<end_of_turn>"]
    ids = _write_tokenizer(folder, GEMMA3_TEMPLATE, _GEMMA3_TOKENS, controls, ["<end_of_turn>"], add_bos_token=True)
    config = {
        "model_type": "gemma3_text",
        "vocab_size": len(ids) + VOCAB_PADDING,
        "num_hidden_layers": 3,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 24,
        "rope_theta": 5000.0,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    return _TEXT | config, ids


def _gemma4_text(folder: Path, size: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
    ids = _write_tokenizer(folder, GEMMA4_TEMPLATE, _GEMMA4_TOKENS, _GEMMA4_CONTROLS, ["<turn|>", "<|tool_response>"])
    config = {
        "model_type": "gemma4_text",
        "vocab_size": len(ids) + VOCAB_PADDING,
        "vocab_size_per_layer_input": len(ids) + VOCAB_PADDING,
        "num_hidden_layers": len(size["layer_types"]),
        "global_head_dim": 32,
        "final_logit_softcapping": 8.0,
        "rope_parameters": {
            _LOCAL: {"rope_type": "default", "rope_theta": 100.0},
            _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        },
    }
    return _TEXT | config | dict(size), ids


def _write_gemma4(
    folder: Path, seed: int, size: Mapping[str, Any], own_vision: Mapping[str, Any], audio: Mapping[str, Any] | None
) -> None:
    text, ids = _gemma4_text(folder, size)
    cells = {"patch_size": 4, "pooling_kernel_size": 2}
    vision = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 2240}
    config = {
        "model_type": "gemma4",
        "text_config": text,
        "vision_config": ENCODER_SIZES | vision | cells | dict(own_vision),
        "audio_config": audio,
        "video_token_id": ids["<|video|>"],
        **{f"{name}_id": ids[token] for name, token in _GEMMA4_TOKENS.items()},
    }
    processor = {
        "processor_class": "Gemma4Processor",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 140, **cells},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor", "num_frames": 2, **cells},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "feature_size": 16},
    }
    write_json(folder, processor_config=processor)
    _write_model(folder, seed, "Gemma4ForConditionalGeneration", config)


def _write_tokenizer(
    folder: Path, template: str, named: Mapping[str, str], controls: Sequence[str], ends: Sequence[str], **config: Any
) -> dict[str, int]:
    """As Gemma's does, it joins characters, writes a space as ▁, and falls back on a token for each byte."""
    merges: list[Any] = list(dict.fromkeys((word[:end], word[end]) for word in _WORDS for end in range(1, len(word))))
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁\n", *string.printable[:94], *map("".join, merges)]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *controls, *named.values(), *pieces]
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.GemmaTokenizer(ids, merges, extra_special_tokens=dict(named), **config)
    tokenizer.add_tokens(list(controls), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    write_json(folder, generation_config={"bos_token_id": 2, "eos_token_id": [1, *(ids[token] for token in ends)]})
    return ids


def _write_model(
    folder: Path, seed: int, architecture: str, config: Mapping[str, Any], hub_prefixes: Mapping[str, str] = {}
) -> None:
    write_json(folder, config={"architectures": [architecture], "dtype": "bfloat16", **config})
    tensors = random_tensors(folder, seed, hub_prefixes)
    for name, tensor in tensors.items():
        if name.endswith("embed_tokens.weight"):  # At full size, the tied head would just repeat the last token.
            tensor.mul_(0.3)
        elif name.endswith("k_norm.weight"):  # Attention would otherwise see only one key.
            tensor.sub_(1 if "Gemma3" in architecture else 0.6)
    if "Gemma4" in architecture:
        tensors |= _gemma4_extras(folder)
    write_shards(folder, tensors)


def _gemma4_extras(folder: Path) -> dict[str, torch.Tensor]:
    """The stored buffers, and the projections that the releases keep in layers that share their keys and values."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    buffers = {name: like for name, like in model.state_dict().items() if name in dict(model.named_buffers())}
    extras = {
        name: torch.empty(like.shape).uniform_(0.6, 1.2) * {"_min": -3, "_max": 3}.get(name[-4:], 1)
        for name, like in buffers.items()
    }
    for name, module in model.named_modules():
        if getattr(module, "is_kv_shared_layer", False):
            unused = {"k_proj": (module.head_dim, module.q_proj.in_features), "k_norm": (module.head_dim,)}
            unused["v_proj"] = unused["k_proj"]
            extras |= {f"{name}.{part}.weight": torch.randn(shape) for part, shape in unused.items()}
    return extras
