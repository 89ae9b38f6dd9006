"""Tiny models with each family's markers of thinking and markup for calls, in short templates of the same habits."""

import shutil
from dataclasses import dataclass

from tokenizers import Tokenizer

from triptych_llm.structured_output.calls import CallFormat
from triptych_llm.structured_output.calls.gemma import GEMMA
from triptych_llm.structured_output.calls.key_values import GLM_ON_LINES, QWEN_XML
from triptych_llm.structured_output.calls.mistral import MISTRAL_NAMED


@dataclass(frozen=True)
class Thinker:
    form: CallFormat
    opening: str  # What the model writes before its thinking. Empty if the prompt has it.
    closing: str
    template: str
    tokens: tuple[str, ...] = ()
    are_special: bool = False

    def says(self, thinking, answer):
        return self.opening + thinking + self.closing + answer

    def write(self, folder, copy):
        """The checkpoint in `folder`, with this template. The tokens take its spare rows."""
        shutil.copytree(folder, copy)
        tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
        (tokenizer.add_special_tokens if self.are_special else tokenizer.add_tokens)(list(self.tokens))
        tokenizer.save(str(copy / "tokenizer.json"))
        (copy / "chat_template.jinja").write_text(self.template)
        return copy


def _template(message, call, reply, off):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:" + message
        + "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{{ " + repr(off) + " if enable_thinking is false else "
        + repr(reply) + " }}{% endif %}"
    )  # fmt: skip


_THINK_TAGS = (
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content.split('</think>')[-1] }}"
)
_VALUE = "(v if v is string else v | tojson)"

THINKERS = {
    "qwen": Thinker(
        QWEN_XML,
        opening="",
        closing="\n</think>\n\n",
        template=_template(
            _THINK_TAGS,
            "{{ '<tool_call>\n<function=' + f.name + '>\n' }}{% for k, v in f.arguments | items %}"
            "{{ '<parameter=' + k + '>\n' + "
            + _VALUE
            + " + '\n</parameter>\n' }}{% endfor %}</function>\n</tool_call>",
            reply="<think>\n",
            off="<think>\n\n</think>\n\n",
        ),
        tokens=("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
    "gemma": Thinker(
        GEMMA,
        opening="<|channel>thought\n",
        closing="\n<channel|>",
        template=_template(
            "{{ '<|channel>thought\n' + m.reasoning + '<channel|>' if m.reasoning }}{{ m.content }}",
            "<|tool_call>call:{{ f.name + '{' }}{% for k, v in f.arguments | items %}{{ ',' if not loop.first }}"
            """{{ k }}:{{ '<|"|>' + v + '<|"|>' if v is string else v }}{% endfor %}}<tool_call|>""",
            reply="",
            off="<|channel>thought\n<channel|>",
        ),
        tokens=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        are_special=True,
    ),
    "mistral": Thinker(
        MISTRAL_NAMED,
        opening="[THINK]",
        closing="[/THINK]",
        template=_template(
            "{{ raise_exception('Nine.') if m.role == 'tool' and m.tool_call_id | length != 9 }}"
            "{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
            "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}",
            "{{ raise_exception('Nine.') if c.id | length != 9 }}"
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
            reply="",
            off="",
        ),
        tokens=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
        are_special=True,
    ),
    "glm in plain text": Thinker(
        GLM_ON_LINES,
        opening="<think>",
        closing="</think>\n",
        template=_template(
            _THINK_TAGS,
            "<tool_call>{{ f.name + '\n' }}{% for k, v in f.arguments | items %}"
            "{{ '<arg_key>' + k + '</arg_key>\n<arg_value>' + "
            + _VALUE
            + " + '</arg_value>\n' }}{% endfor %}</tool_call>",
            reply="",
            off="\n<think></think>",
        ),
    ),
}
