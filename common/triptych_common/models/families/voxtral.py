"""The media processor of Voxtral, with the chat format that its releases leave to mistral-common."""

from triptych_common.media import Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families.audio import WINDOW_POSITIONS, WINDOW_SAMPLES, AudioProcessor
from triptych_common.models.families.base import Expansion

_BEGIN = "[BEGIN_AUDIO]"

# Version 7 of Mistral's format. A blank line joins texts that follow each other, also across messages of one role.
_TEMPLATE = """<s>
{%- set state = namespace(after_text=false, last_question=0) %}
{%- for m in messages %}
  {%- if m.role == 'user' and (loop.first or loop.previtem.role != 'user') %}
    {%- set state.last_question = loop.index %}
  {%- endif %}
{%- endfor %}
{%- for m in messages %}
  {%- set stands_alone = m.role in ('system', 'tool') %}
  {%- if stands_alone or loop.first or loop.previtem.role != m.role or loop.previtem.tool_calls %}
    {%- set state.after_text = false %}
    {%- if tools and loop.index == state.last_question %}
      {{- '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- '[TOOL_RESULTS]' ~ m.tool_call_id ~ '[TOOL_CONTENT]' if m.role == 'tool' }}
    {{- {'system': '[SYSTEM_PROMPT]', 'user': '[INST]'}.get(m.role, '') }}
  {%- endif %}
  {%- for part in ([{'text': m.content}] if m.content is string else m.content or []) %}
    {%- if 'text' not in part %}
      {{- '[AUDIO]' }}
      {%- set state.after_text = false %}
    {%- elif part.text %}
      {{- '\\n\\n' if state.after_text }}
      {{- part.text.rstrip(' ') if m.role == 'assistant' and loop.last else part.text }}
      {%- set state.after_text = true %}
    {%- endif %}
  {%- endfor %}
  {%- for call in m.tool_calls or [] %}
    {{- '[TOOL_CALLS][' if loop.first else ', ' }}
    {{- {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson }}
    {{- ']' if loop.last }}
  {%- endfor %}
  {%- if stands_alone or loop.last or loop.nextitem.role != m.role or m.tool_calls %}
    {{- {'system': '[/SYSTEM_PROMPT]', 'user': '[/INST]', 'tool': '[/TOOL_RESULTS]'}.get(m.role, '</s>') }}
  {%- endif %}
{%- endfor %}"""


class VoxtralProcessor(AudioProcessor):
    """A recording is padded with silence to whole windows, which is encoded and billed like the rest."""

    placeholder = "[AUDIO]"
    chat_template = _TEMPLATE

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        audio = checkpoint.config.get("audio_config", {})
        positions_per_token = audio.get("intermediate_size", 5120) // audio.get("hidden_size", 1280)
        self.min_embeddings = WINDOW_POSITIONS // positions_per_token

    def padded(self, samples: int) -> int:
        return -(-samples // WINDOW_SAMPLES) * WINDOW_SAMPLES

    def window_tokens(self, samples: int) -> int:
        return self.min_embeddings

    def unwrap(self, prompt: str) -> str:
        return prompt.replace(_BEGIN + self.placeholder, self.placeholder)

    def expansion(self, original: Size, size: Size) -> Expansion:
        return Expansion(_BEGIN + self.placeholder, [self.num_tokens(size)])
