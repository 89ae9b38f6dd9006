"""Short chat templates that render conversations as Gemma's releases do."""

_PARTS = "([{'type': 'text', 'text': m.content}] if m.content is string else m.content or [])"
_ROLE = "('model' if m.role == 'assistant' else m.role)"

# It has no system turn, and insists that the roles alternate.
GEMMA3_TEMPLATE = (
    "{% set first = messages[0] %}{% set has_system = first.role == 'system' %}{{ bos_token }}"
    "{% for m in messages[has_system | int:] %}"
    "{{ raise_exception('The roles must alternate.') if (m.role == 'user') != (loop.index is odd) }}"
    "{{ '<start_of_turn>' + " + _ROLE + " + '\n' }}"
    "{% if loop.first and has_system %}"
    "{{ (first.content if first.content is string else first.content[0].text) + '\n\n' }}{% endif %}"
    "{% for part in " + _PARTS + " %}{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}"
    "{{ '<end_of_turn>\n' }}{% endfor %}{{ '<start_of_turn>model\n' if add_generation_prompt }}"
)

# Values are written as JSON is, but strings stand between <|"|> and keys are bare.
_MACROS = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}"
    "{% for key, each in v | dictsort %}{{ key }}:{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is iterable %}[{% for each in v %}{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% macro content(m) %}{% for part in " + _PARTS + " %}"
    "{{ part.text | trim if part.type == 'text' else '<|' + part.type + '|>' }}{% endfor %}{% endmacro %}"
)
_SYSTEM_TURN = (
    "{% set has_system = messages[0].role == 'system' %}{% if has_system or tools or enable_thinking %}"
    "{{ '<|turn>system\n' }}{{ '<|think|>\n' if enable_thinking }}"
    "{% if has_system %}{{ content(messages[0]) }}{{ ' ' if messages[0].content is not string }}{% endif %}"
    "{% for tool in tools or [] %}<|tool>declaration:{{ tool.function.name }}"
    "{{ value({'description': tool.function.description or '', 'parameters': tool.function.parameters or {} }) }}"
    "<tool|>{% endfor %}{{ '<turn|>\n' }}{% endif %}"
)
# The model's turn goes on through its calls and their results, and only the latest turn keeps its thinking.
_TURNS = (
    "{% set turns = messages[has_system | int:] %}{% set names = namespace(by_id={}) %}{% for m in turns %}"
    "{% if m.role == 'tool' %}<|tool_response>response:{{ names.by_id.get(m.tool_call_id, 'unknown') }}"
    "{{ value({'value': content(m)}) }}<tool_response|>"
    "{{ '<turn|>\n' if not loop.last and loop.nextitem.role == 'user' }}"
    "{% else %}{% if loop.first or m.role == 'user' or loop.previtem.role != 'tool' %}"
    "{{ '<|turn>' + " + _ROLE + " + '\n' }}{% endif %}"
    "{% set thinking = m.reasoning or m.reasoning_content %}"
    "{% if thinking and 'user' not in turns[loop.index:] | map(attribute='role') %}"
    "{{ '<|channel>thought\n' + thinking + '\n<channel|>' }}{% endif %}"
    "{% for call in m.tool_calls or [] %}"
    "{% set names.by_id = dict(names.by_id, **{call.id or '': call.function.name}) %}"
    "<|tool_call>call:{{ call.function.name }}{{ value(call.function.arguments) }}<tool_call|>{% endfor %}"
    "{{ content(m) }}{{ '<turn|>\n' if not m.tool_calls else '<|tool_response>' if loop.last }}{% endif %}{% endfor %}"
)
_REPLY = (
    "{% if add_generation_prompt and messages[-1].role == 'tool' %}{{ '<|channel>thought\n' if enable_thinking }}"
    "{% elif add_generation_prompt and not messages[-1].tool_calls %}{{ '<|turn>model\n' }}"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)
GEMMA4_TEMPLATE = _MACROS + "{{ bos_token }}" + _SYSTEM_TURN + _TURNS + _REPLY
