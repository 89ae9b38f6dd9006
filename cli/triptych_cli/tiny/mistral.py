"""Tiny Mistral, Ministral and Ministral 3. The last one's template has the newer of two ways to call tools."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import processors

from triptych_cli.tiny.files import random_tensors, write_json, write_shards
from triptych_cli.tiny.text import DECODER_SIZES
from triptych_cli.tiny.vocabulary import VOCAB_PADDING, byte_tokenizer, write_tokenizer

CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
CONTROLS += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"]
NEWER_CONTROLS = ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]

_START = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% set turns = messages if system is none else messages[1:] %}"
    "{% for m in turns if m.role != 'tool' and not m.tool_calls %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('The user and the assistant must take turns.') }}{% endif %}{% endfor %}{{ bos_token }}"
)
_TOOLS = "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]"

# The tools and the system message go with the last question. Calls are a JSON list, and have ids of nine characters.
MISTRAL_TEMPLATE = (
    "{% macro id(text) %}{{ raise_exception('The id of a call must have 9 characters.') if text | length != 9 }}"
    "{{ text | tojson }}{% endmacro %}" + _START + "{% for m in turns %}{% if m.role == 'user' %}"
    "{% if tools and 'user' not in turns[loop.index:] | map(attribute='role') %}" + _TOOLS + "{% endif %}"
    "{{ '[INST]' + (system + '\n\n' if loop.last and system is not none else '') + m.content }}[/INST]"
    "{% elif m.role == 'tool' %}"
    '[TOOL_RESULTS]{"content": {{ m.content }}, "call_id": {{ id(m.tool_call_id) }}}[/TOOL_RESULTS]'
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}"
    "{{ (call.function | tojson)[:-1] }}, \"id\": {{ id(call.id) }}}{{ ']' if loop.last else ', ' }}{% endfor %}"
    "{{ eos_token }}{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)

# Thinking is a part of a message's content, and each call is its name and then its arguments.
MINISTRAL3_TEMPLATE = (
    "{% macro text(content) %}{% for part in ([{'text': content}] if content is string else content or []) %}"
    "{% if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]"
    "{% else %}{{ '[IMG]' if part.type in ('image', 'image_url') else part.text }}{% endif %}{% endfor %}{% endmacro %}"
    + _START
    + "[SYSTEM_PROMPT]{{ '[THINK]Think here.[/THINK]Answer here.' if system is none else text(system) }}"
    "[/SYSTEM_PROMPT]{% if tools %}" + _TOOLS + "{% endif %}"
    "{% for m in turns %}{% if m.role == 'user' %}[INST]{{ text(m.content) }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}{{ text(m.content) }}{% for call in m.tool_calls or [] %}{% set given = call.function.arguments %}"
    "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ given if given is string else given | tojson }}{% endfor %}"
    "{{ eos_token }}{% endif %}{% endfor %}"
)


def write_mistral(folder: Path, seed: int) -> None:
    """With a sliding window, as the first release has."""
    config = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 24}
    _write(folder, seed, write_mistral_tokenizer(folder, MISTRAL_TEMPLATE) | config | {"rope_theta": 200.0})


def write_ministral(folder: Path, seed: int) -> None:
    config = {"architectures": ["MinistralForCausalLM"], "model_type": "ministral", "rope_theta": 200.0}
    windows = {"sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]}
    _write(folder, seed, write_mistral_tokenizer(folder, MISTRAL_TEMPLATE) | config | windows)


def write_ministral3(folder: Path, seed: int) -> None:
    rope = {
        "rope_type": "yarn",
        "rope_theta": 200.0,
        "factor": 128.0,
        "original_max_position_embeddings": 32,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }
    config = {"architectures": ["Ministral3ForCausalLM"], "model_type": "ministral3", "rope_parameters": rope}
    _write(folder, seed, write_mistral_tokenizer(folder, MINISTRAL3_TEMPLATE, NEWER_CONTROLS) | config)


def write_mistral_tokenizer(folder: Path, template: str, more_controls: Sequence[str] = ()) -> dict[str, Any]:
    """Writes a tokenizer whose markup is all special tokens, and returns the config of a decoder that fits it."""
    tokenizer = byte_tokenizer([*CONTROLS, *more_controls])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", CONTROLS.index("<s>"))])
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    ids = write_tokenizer(folder, tokenizer, tokenizer_class="PreTrainedTokenizerFast", chat_template=template, **names)
    ends = {"bos_token_id": ids["<s>"], "eos_token_id": ids["</s>"]}
    write_json(folder, generation_config=ends)
    sizes = {"vocab_size": len(ids) + VOCAB_PADDING, "head_dim": 32, "sliding_window": None}
    return DECODER_SIZES | ends | sizes | {"hidden_act": "silu", "rms_norm_eps": 1e-5, "torch_dtype": "bfloat16"}


def _write(folder: Path, seed: int, config: dict[str, Any]) -> None:
    write_json(folder, config=config)
    write_shards(folder, random_tensors(folder, seed, {}))
