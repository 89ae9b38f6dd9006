"""Short chat templates. The last four render plain conversations as their families' releases do, quirks included."""

PARTS_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n{% endfor %}Assistant:"
)
STRING_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "<|im_start|>assistant\n"
)

_DEFAULT_SYSTEM = "{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' if messages[0].role != 'system' }}"
_QWEN_REPLY = "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"


def _qwen_turns(turn_is_shown: str, media_is_shown: str) -> str:
    return (
        "{% for m in messages %}{% if " + turn_is_shown + " %}<|im_start|>{{ m.role }}\n"
        "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
        "{% if part.type not in ('image', 'video') %}{{ part.text }}"
        "{% elif " + media_is_shown + " %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
        "{% endfor %}<|im_end|>\n{% endif %}{% endfor %}"
    )


QWEN2_VL_TEMPLATE = _DEFAULT_SYSTEM + _qwen_turns("true", "true") + _QWEN_REPLY
QWEN3_VL_TEMPLATE = _qwen_turns("loop.first or m.role != 'system'", "m.role == 'user'") + _QWEN_REPLY

# It takes strings only. The template that knows audio is built into transformers' processor.
QWEN2_AUDIO_TEMPLATE = _DEFAULT_SYSTEM + STRING_TEMPLATE.removesuffix("<|im_start|>assistant\n") + _QWEN_REPLY

MLLAMA_TEMPLATE = (
    "{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>\n\n{% endmacro %}"
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
    "{% set system = messages[0].content | trim if messages[0].role == 'system' else '' %}"
    "{% set parts = turns | map(attribute='content') | reject('string') | sum(start=[]) %}"
    "{{ bos_token }}{% if 'image' not in parts | map(attribute='type') %}"
    "{{ header('system') }}Cutting Knowledge Date: December 2023\n"
    "Today Date: {{ date_string or (strftime_now('%d %b %Y') if strftime_now is defined else '26 Jul 2024') }}\n\n"
    "{{ system }}<|eot_id|>"
    "{% elif system %}{{ raise_exception('A system message cannot go with an image.') }}{% endif %}"
    "{% for m in turns %}{{ header(m.role) }}"
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}<|eot_id|>{% endfor %}"
    "{{ header('assistant') if add_generation_prompt }}"
)
