"""Makes a random model say what a test needs, where its grammar lets it."""

import shutil

from tokenizers import Tokenizer

from support.stack import before_sampling

TOOL_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

TAGGED_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
# As Llama's does, it takes one call in a turn and drops the text beside it.
BARE_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if 'tool_calls' not in m %}{{ m.content }}"
    "{% elif m.tool_calls | length > 1 %}{{ raise_exception('One call only.') }}"
    '{% else %}{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)


def with_tool_tags(folder, copy):
    """A checkpoint whose tags are single tokens but not special ones, as Qwen's are. They take its spare rows."""
    shutil.copytree(folder, copy)
    tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.add_tokens(TOOL_TAGS)
    tokenizer.save(str(copy / "tokenizer.json"))
    return copy


class Script:
    """Every answer prefers the tokens of `text`, and then its end."""

    def __init__(self, monkeypatch, folder, end="<end_of_utterance>"):
        self.text, tokenizer, places = "", Tokenizer.from_file(str(folder / "tokenizer.json")), {}

        def prefer(row, state):
            tokens = tokenizer.encode(self.text + end, add_special_tokens=False).ids
            places[state] = places.get(state, -1) + 1
            row[tokens[min(places[state], len(tokens) - 1)]] += 50

        before_sampling(monkeypatch, prefer)
