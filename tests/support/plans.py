"""Configs of real models, and `triptych plan` run in this process."""

import contextlib
import io
import json
import shlex
from typing import NamedTuple

from triptych_cli import main, plan
from triptych_common.errors import StartupError

QWEN2_AUDIO_7B = {
    "architectures": ["Qwen2AudioForConditionalGeneration"],
    "model_type": "qwen2_audio",
    "text_config": {"model_type": "qwen2", "intermediate_size": 11008, "max_position_embeddings": 8192},
}
LLAMA_VISION_11B = {
    "architectures": ["MllamaForConditionalGeneration"],
    "model_type": "mllama",
    "vision_config": {"image_size": 560},
}
LLAMA_VISION_90B = LLAMA_VISION_11B | {
    "text_config": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_hidden_layers": 100,
        "cross_attention_layers": list(range(3, 100, 5)),
    }
}
QWEN2_7B = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "num_hidden_layers": 28,
    "vocab_size": 152064,
}


def decoder(hidden, inner, layers, heads, kv_heads, head_dim, **rest):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return {name: size for name, size in sizes.items() if size} | rest


def tower(hidden, inner, layers, heads, **rest):
    return decoder(hidden, inner, layers, heads, None, None, **rest)


def release(name, model_type, text, **rest):
    """Its other sizes are transformers' defaults."""
    return {"architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type, "text_config": text} | rest


def qwen35(name, model_type, text, vision=(), tied=False):
    text = text | {"max_position_embeddings": 262144, "tie_word_embeddings": tied}
    vision = {"out_hidden_size": text["hidden_size"], **dict(vision)}
    return release(name, model_type, text, vision_config=vision, tie_word_embeddings=tied)


def gemma4(text, period, vision, **rest):
    types = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (text["num_hidden_layers"] // period)
    return release("Gemma4", "gemma4", text | {"layer_types": types}, vision_config=vision, **rest)


def experts(count, inner):
    return {"num_experts": count, "moe_intermediate_size": inner}


LARGE_GEMMA4 = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "max_position_embeddings": 262144,
}
LARGE_GEMMA4_TOWER = decoder(1152, 4304, 27, 16, 16, 72)
RELEASES = {
    "Qwen3.5-0.8B": qwen35(
        "Qwen3_5",
        "qwen3_5",
        decoder(1024, 3584, 24, 8, 2, 256, linear_num_value_heads=16),
        {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12},
        tied=True,
    ),
    "Qwen3.5-27B": qwen35("Qwen3_5", "qwen3_5", decoder(5120, 17408, 64, 24, 4, 256, linear_num_value_heads=48)),
    "Qwen3.5-35B-A3B": qwen35("Qwen3_5Moe", "qwen3_5_moe", decoder(2048, None, 40, 16, 2, 256, **experts(256, 512))),
    "Qwen3-30B-A3B": {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    | decoder(2048, 6144, 48, 32, 4, 128, **experts(128, 768), max_position_embeddings=40960),
    "Gemma-3-27B": release(
        "Gemma3",
        "gemma3",
        decoder(5376, 21504, 62, 32, 16, 128, sliding_window=1024),
        vision_config=tower(1152, 4304, 27, 16, image_size=896, patch_size=14, vision_use_head=False),
    ),
    "Gemma-4-E2B": gemma4(
        decoder(1536, 6144, 35, 8, 1, 256, num_kv_shared_layers=20, use_double_wide_mlp=True), 5, {}, audio_config={}
    ),
    "Gemma-4-31B": gemma4(
        decoder(5376, 21504, 60, 32, 16, 256, num_global_key_value_heads=4, **LARGE_GEMMA4), 6, LARGE_GEMMA4_TOWER
    ),
    "Gemma-4-26B-A4B": gemma4(
        decoder(2816, 2112, 30, 16, 8, 256, num_global_key_value_heads=2, **LARGE_GEMMA4)
        | {"enable_moe_block": True, "top_k_experts": 8, **experts(128, 704)},
        6,
        LARGE_GEMMA4_TOWER,
    ),
    "Mistral-7B-v0.1": {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    | {"sliding_window": 4096, "max_position_embeddings": 32768},
    "Mistral-Small-3.1": release("Mistral3", "mistral3", None),
    "InternVL3-8B": release(
        "InternVL", "internvl", QWEN2_7B | {"vocab_size": 151674}, vision_config=tower(1024, 4096, 24, 16)
    ),
    "Voxtral-Mini-3B": release("Voxtral", "voxtral", {"num_attention_heads": 32}),
}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


class Outcome(NamedTuple):
    printed: str | dict  # Parsed, if it is JSON.
    error: str | None  # With which the command then exits.


def config_folder(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def run_plan(folder, line):
    error = None
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            plan.run(main.parse(["plan", str(folder), *shlex.split(line)]))
        except StartupError as raised:
            error = str(raised)
    text = output.getvalue()
    return Outcome(json.loads(text) if text.startswith("{") else text, error)


def planned(folder, line):
    """The JSON of a plan that succeeds."""
    printed, error = run_plan(folder, f"{line} --json")
    assert error is None, error
    return printed
