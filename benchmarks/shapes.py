"""Writes a checkpoint of Qwen2-VL-2B's shape with random weights, 4.4 GB, for benchmarks that need a real size.

    python benchmarks/shapes.py FOLDER

Its tokenizer and image limits are those of `triptych tiny qwen2-vl`. `DECODERS` are the sizes that
benchmarks/memory_bound.py runs.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, Qwen2VLForConditionalGeneration

from triptych_cli import tiny
from triptych_cli.tiny.files import write_json, write_shards

# The text model of each kind's smallest release, as its config.json.
DECODERS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "full_attention_interval": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "vocab_size": 248320,
        "tie_word_embeddings": True,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
    },
    "Gemma-4-E2B": {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
        "vocab_size": 262144,
    },
    "Qwen3-30B-A3B": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
    },
}

DECODER = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "max_window_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
TOWER = {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16, "hidden_size": 1536}


def write_qwen2_vl_2b(folder: Path) -> None:
    tiny.write("qwen2-vl", folder)
    config = json.loads((folder / "config.json").read_text()) | DECODER
    config["vision_config"] |= TOWER
    write_json(folder, config=config)
    with torch.device("meta"):
        model = Qwen2VLForConditionalGeneration(AutoConfig.from_pretrained(folder))
    torch.manual_seed(0)
    write_shards(folder, {hub_name(name): random_like(tensor) for name, tensor in model.named_parameters()})


def hub_name(name: str) -> str:
    return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


def random_like(parameter: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty(parameter.shape)
    if parameter.dim() > 1:
        return tensor.normal_(0, parameter[0].numel() ** -0.5).bfloat16()
    return tensor.uniform_(-1, 1).bfloat16()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="A new or empty folder.")
    write_qwen2_vl_2b(parser.parse_args().folder)
