"""What the calls need to know of the model, apart from its engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from triptych_common.models.adapters import Adapter
from triptych_common.models.families import MediaProcessor
from triptych_common.settings.speculation import NgramConfig
from triptych_llm.inputs.builder import PromptBuilder
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.reasoning.parser import Markers
from triptych_llm.request import SamplingParams
from triptych_llm.serving.speech.whisper.vocabulary import SpeechVocabulary
from triptych_llm.structured_output.calls import CallFormat
from triptych_llm.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatConfig:
    """What a model that answers Generate has."""

    prompts: PromptBuilder
    call_format: CallFormat
    vocab_size: int
    default_sampling: SamplingParams
    default_max_tokens: int | None
    eos_token_ids: frozenset[int]
    max_tokens: int | None = None  # No answer is longer, whatever its request asks.
    reasoning: Markers | None = None  # If the model thinks.
    ngrams: NgramConfig | None = None  # If drafts are taken from each request's own text.


@dataclass(frozen=True)
class ServedModel:
    tokenizer: Tokenizer
    processor: MediaProcessor | None  # None if it takes only text.
    limits: PromptLimits
    task: ChatConfig | SpeechVocabulary  # The latter is Whisper's, which does not chat.
    seed: int | None = None  # From which the requests that have none get theirs.
    # For each adapter, in their order. One that brings no tokenizer or template has this one's `task`.
    adapted: Mapping[Adapter, "ServedModel"] = field(default_factory=dict)
