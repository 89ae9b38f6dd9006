"""Tiny Qwen3.5, dense and with experts, each also without its vision encoder."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from triptych_cli.tiny.files import random_tensors, write_json, write_shards
from triptych_cli.tiny.qwen3 import MARKUP, with_expert_modules
from triptych_cli.tiny.qwen_vl import MARKERS, QWEN3_VISION, write_qwen3_processor
from triptych_cli.tiny.text import DECODER_SIZES
from triptych_cli.tiny.vocabulary import VOCAB_PADDING, write_qwen_tokenizer

# As the releases': the prompt opens the thinking, and only that since the last question stays in it. Calls are XML.
TEMPLATE = (
    "{% macro text(m) %}{% for part in ([{'text': m.content}] if m.content is string else m.content or []) %}"
    "{% if part.type not in ('image', 'video') %}{{ part.text }}"
    "{% elif m.role == 'system' %}{{ raise_exception('A system message cannot have media.') }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endmacro %}"
    "{{ raise_exception('There is no question.') if 'user' not in messages | map(attribute='role') }}"
    "{% set system = text(messages[0]) | trim if messages[0].role == 'system' else none %}"
    "{% if tools %}{{ '<|im_start|>system\n<tools>' }}{% for tool in tools %}{{ '\n' ~ tool | tojson }}{% endfor %}"
    "{{ '\n</tools>\nCall one as <tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>' }}"
    "{{ '\n</tool_call>' + ('\n\n' + system if system else '') + '<|im_end|>\n' }}"
    "{% elif system is not none %}{{ '<|im_start|>system\n' + system + '<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{% set content = text(m) | trim %}"
    "{% if m.role == 'user' %}{{ '<|im_start|>user\n' + content + '<|im_end|>\n' }}"
    "{% elif m.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}"
    "{% set is_inline = m.reasoning_content is not string and '</think>' in content %}"
    "{% set thought = content.split('</think>')[0].split('<think>')[-1] if is_inline else m.reasoning_content %}"
    "{% set answer = content.split('</think>')[-1].lstrip('\n') if is_inline else content %}"
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "{{ '<think>\n' + (thought or '') | trim + '\n</think>\n\n' }}{% endif %}{{ answer }}"
    "{% for call in m.tool_calls or [] %}{{ '\n' if not loop.first else '\n\n' if answer }}"
    "{{ '<tool_call>\n<function=' + call.function.name + '>\n' }}"
    "{% for key, value in call.function.arguments | items %}{{ '<parameter=' + key + '>\n' }}"
    "{{ value | tojson if value is iterable and value is not string else value }}{{ '\n</parameter>\n' }}{% endfor %}"
    "{{ '</function>\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\n' }}"
    "{% elif m.role == 'tool' %}{{ '<|im_start|>user' if not loop.first and loop.previtem.role != 'tool' }}"
    "{{ '\n<tool_response>\n' + content + '\n</tool_response>' }}"
    "{{ '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}"
    "{% elif m.role != 'system' or not loop.first %}"
    "{{ raise_exception('Only the first message may be a system message, and there are no other roles.') }}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)

_TEXT = DECODER_SIZES | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "head_dim": 64,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 200.0,  # With the releases' ten million, 2-D positions would hardly rotate so short a head.
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [4, 2, 2],
    },
}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 48,
}


def write_qwen3_5(folder: Path, seed: int) -> None:
    _write_with_vision(folder, "Qwen3_5", "qwen3_5", {"tie_word_embeddings": True})
    write_shards(folder, _random_tensors(folder, seed))


def write_qwen3_5_moe(folder: Path, seed: int) -> None:
    """Its release has fused experts."""
    _write_with_vision(folder, "Qwen3_5Moe", "qwen3_5_moe", _EXPERTS)
    write_shards(folder, _random_tensors(folder, seed))


def write_qwen3_5_text(folder: Path, seed: int) -> None:
    text, _ = _write_text_files(folder, "qwen3_5")
    write_json(folder, config=text | {"architectures": ["Qwen3_5ForCausalLM"]})
    write_shards(folder, _random_tensors(folder, seed))


def write_qwen3_5_moe_text(folder: Path, seed: int) -> None:
    """With a module for each expert, as quantized releases have."""
    text, _ = _write_text_files(folder, "qwen3_5_moe")
    write_json(folder, config=text | _EXPERTS | {"architectures": ["Qwen3_5MoeForCausalLM"]})
    write_shards(folder, with_expert_modules(_random_tensors(folder, seed)))


def _write_with_vision(folder: Path, name: str, model_type: str, settings: dict[str, Any]) -> None:
    text, markers = _write_text_files(folder, model_type)
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text | settings,
        "vision_config": QWEN3_VISION | {"model_type": model_type, "deepstack_visual_indexes": [], "depth": 2},
        "tie_word_embeddings": settings.get("tie_word_embeddings", False),
    }
    write_json(folder, config=config | markers)
    write_qwen3_processor(folder)


def _write_text_files(folder: Path, model_type: str) -> tuple[dict[str, Any], dict[str, int]]:
    """Returns the decoder's config and the markers' ids. As in the small releases, only the tokenizer ends a turn."""
    ids = write_qwen_tokenizer(folder, list(MARKERS.values()), MARKUP)
    stored = json.loads((folder / "tokenizer.json").read_text())
    splitting = json.loads(transformers.Qwen3_5Tokenizer().backend_tokenizer.to_str())["pre_tokenizer"]
    write_json(folder, tokenizer=stored | {"pre_tokenizer": splitting})  # It keeps combining marks with their letters.
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    text = {
        "model_type": f"{model_type}_text",
        "vocab_size": len(ids) + VOCAB_PADDING,
        "eos_token_id": ids["<|endoftext|>"],
    }
    return _TEXT | text, {key: ids[token] for key, token in MARKERS.items() if key != "vision_token_id"}


def _random_tensors(folder: Path, seed: int) -> dict[str, torch.Tensor]:
    """With a tensor of the head that predicts further tokens, which the releases have and nothing reads."""
    tensors = random_tensors(folder, seed, {})
    for name, tensor in tensors.items():
        if name.endswith("A_log"):  # Some heads must remember a whole prompt, or a lost state would not show.
            tensor += torch.linspace(-6, 0, len(tensor))
        elif name.endswith("norm.weight") and "visual" not in name and "linear_attn" not in name:
            tensor -= 1  # These scale by 1 + weight.
    width = DECODER_SIZES["hidden_size"]
    return tensors | {"mtp.fc.weight": torch.randn(width, 2 * width)}
