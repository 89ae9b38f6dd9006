"""Tiny Qwen3, Qwen3-MoE and Qwen3-VL-MoE."""

import json
from pathlib import Path
from typing import Any

import torch

from triptych_cli.tiny.files import random_tensors, write_json, write_shards
from triptych_cli.tiny.qwen_vl import write_qwen3_vl
from triptych_cli.tiny.text import DECODER_SIZES
from triptych_cli.tiny.vocabulary import VOCAB_PADDING, write_qwen_tokenizer

MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]

# As the release's: the model opens its own thinking, and only that since the last question stays in the prompt.
TEMPLATE = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% if tools %}{{ '<|im_start|>system\n' + ('' if system is none else system + '\n\n') }}<tools>"
    "{% for tool in tools %}{{ '\n' ~ tool | tojson }}{% endfor %}"
    '{{ \'\n</tools>\nCall one as <tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call><|im_end|>\n\' }}'
    "{% elif system is not none %}{{ '<|im_start|>system\n' + system + '<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}"
    "{% set is_inline = m.reasoning_content is not string and '</think>' in m.content %}"
    "{% set thought = m.content.split('</think>')[0].split('<think>')[-1] if is_inline else m.reasoning_content %}"
    "{% set answer = m.content.split('</think>')[-1].lstrip('\n') if is_inline else m.content %}"
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') and (thought or loop.last) %}"
    "{{ '<think>\n' + (thought or '').strip('\n') + '\n</think>\n\n' }}{% endif %}{{ answer }}"
    "{% for call in m.tool_calls or [] %}{% set given = call.function.arguments %}"
    '{{ \'\n\' if answer or not loop.first }}{{ \'<tool_call>\n{"name": "\' + call.function.name }}", "arguments": '
    "{{ given if given is string else given | tojson }}{{ '}\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\n' }}"
    "{% elif m.role == 'tool' %}{{ '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' }}"
    "{{ '\n<tool_response>\n' + m.content + '\n</tool_response>' }}"
    "{{ '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}"
    "{% elif m.role == 'user' or not loop.first %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)

EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


def write_qwen3(folder: Path, seed: int) -> None:
    _write_text_files(folder, architectures=["Qwen3ForCausalLM"], model_type="qwen3", tie_word_embeddings=True)
    write_shards(folder, random_tensors(folder, seed, {}))


def write_qwen3_moe(folder: Path, seed: int) -> None:
    """Its release has a module for each expert."""
    _write_text_files(folder, architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", **EXPERTS)
    write_shards(folder, with_expert_modules(random_tensors(folder, seed, {})))


def write_qwen3_vl_moe(folder: Path, seed: int) -> None:
    """Its release has fused experts, each with a row for each input."""
    write_qwen3_vl(folder, seed)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Qwen3VLMoeForConditionalGeneration"], "model_type": "qwen3_vl_moe"}
    config["tie_word_embeddings"] = False
    config["text_config"] |= EXPERTS | {"model_type": "qwen3_vl_moe_text"}
    config["vision_config"]["model_type"] = "qwen3_vl_moe"
    write_json(folder, config=config)
    tensors = random_tensors(folder, seed, {})
    write_shards(folder, {name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors.items()})


def with_expert_modules(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The same tensors, with transformers' fused experts split into a module each."""
    split = {}
    for name, tensor in tensors.items():
        experts, _, fused = name.rpartition(".")
        if not experts.endswith(".experts"):
            split[name] = tensor
            continue
        projections = fused.removesuffix("_proj").split("_")
        for number, expert in enumerate(tensor):
            for projection, weight in zip(projections, expert.chunk(len(projections)), strict=True):
                split[f"{experts}.{number}.{projection}_proj.weight"] = weight.clone()
    return split


def _write_text_files(folder: Path, **settings: Any) -> None:
    ids = write_qwen_tokenizer(folder, [], MARKUP, chat_template=TEMPLATE)
    end_of_text = ids["<|endoftext|>"]
    end_of_turn = ids["<|im_end|>"]
    generation = {"bos_token_id": end_of_text, "pad_token_id": end_of_text, "eos_token_id": [end_of_turn, end_of_text]}
    config = {
        "vocab_size": len(ids) + VOCAB_PADDING,
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_turn,
        "head_dim": 32,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 200.0,
        "sliding_window": None,
        "use_sliding_window": False,
        "torch_dtype": "bfloat16",
    }
    write_json(folder, config=DECODER_SIZES | config | settings, generation_config=generation)
