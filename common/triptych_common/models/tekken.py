"""Mistral's chat format, for the releases that leave it to mistral-common and have only its `tekken.json`."""

from triptych_common.models.checkpoint import Checkpoint

TEKKEN_FILE = "tekken.json"

_VERSIONS = {"v7": 7, "v11": 11, "v13": 13}

# A blank line joins texts that follow each other, also across messages of one role. An image that ends a message of
# text goes first. Tools go before the last question, and from version 13 before the first.
_TEMPLATE = """<s>
{%- set state = namespace(after_text=false, tools_at=0) %}
{%- for m in messages %}
  {%- if m.role == 'user' and (loop.first or loop.previtem.role != 'user') %}
    {%- set state.tools_at = loop.index if version < 13 else state.tools_at or loop.index %}
  {%- endif %}
{%- endfor %}
{%- for m in messages %}
  {%- set stands_alone = m.role in ('system', 'tool') %}
  {%- if stands_alone or loop.first or loop.previtem.role != m.role or loop.previtem.tool_calls %}
    {%- set state.after_text = false %}
    {%- if tools and loop.index == state.tools_at %}
      {{- '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- {'system': '[SYSTEM_PROMPT]', 'user': '[INST]', 'tool': '[TOOL_RESULTS]'}.get(m.role, '') }}
    {{- m.tool_call_id ~ '[TOOL_CONTENT]' if m.role == 'tool' and version < 13 }}
  {%- endif %}
  {%- set parts = [{'text': m.content}] if m.content is string else m.content or [] %}
  {%- set moves = parts and parts[-1].type == 'image' and not parts[:-1] | rejectattr('text', 'defined') | list %}
  {%- for part in (parts[-1:] + parts[:-1] if moves else parts) %}
    {%- if 'text' not in part %}
      {{- '[IMG]' if part.type == 'image' else '[AUDIO]' }}
      {%- set state.after_text = false %}
    {%- elif part.text %}
      {{- '\\n\\n' if state.after_text }}
      {{- part.text.rstrip(' ') if m.role == 'assistant' and loop.last else part.text }}
      {%- set state.after_text = true %}
    {%- endif %}
  {%- endfor %}
  {%- for call in m.tool_calls or [] %}
    {%- if version < 11 %}
      {{- '[TOOL_CALLS][' if loop.first else ', ' }}
      {{- {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson }}
      {{- ']' if loop.last }}
    {%- else %}
      {{- '[TOOL_CALLS]' ~ call.function.name }}
      {{- '[CALL_ID]' ~ call.id if version < 13 }}
      {{- '[ARGS]' ~ call.function.arguments | tojson }}
    {%- endif %}
  {%- endfor %}
  {%- if stands_alone or loop.last or loop.nextitem.role != m.role or m.tool_calls %}
    {{- {'system': '[/SYSTEM_PROMPT]', 'user': '[/INST]', 'tool': '[/TOOL_RESULTS]'}.get(m.role, '</s>') }}
  {%- endif %}
{%- endfor %}"""


def template_of_version(version: int) -> str:
    return f"{{%- set version = {version} %}}{_TEMPLATE}"


def tekken_template(checkpoint: Checkpoint) -> str | None:
    """The chat template for the version that its tokenizer names. None for another tokenizer or version."""
    version = _VERSIONS.get(checkpoint.read_json(TEKKEN_FILE).get("config", {}).get("version"))
    return template_of_version(version) if version else None
