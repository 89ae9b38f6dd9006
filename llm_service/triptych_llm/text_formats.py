"""How a model's text becomes tokens and where its answers end: the base's way, and that of each adapter."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from triptych_common.errors import StartupError
from triptych_common.models.adapters import Adapter
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import MediaProcessor
from triptych_common.models.families.base import processor_settings
from triptych_common.models.tekken import TEKKEN_FILE, tekken_template
from triptych_common.settings import LlmSettings
from triptych_common.settings.generation import GENERATION_FILE
from triptych_llm.generation_config import GenerationConfig, read_generation_config
from triptych_llm.inputs.template import ChatTemplate, TemplateSource, find_template
from triptych_llm.inputs.template_files import default_template, saved_template
from triptych_llm.reasoning.formats import find_reasoning_format
from triptych_llm.reasoning.parser import Markers
from triptych_llm.serving.speech.whisper.vocabulary import SpeechVocabulary
from triptych_llm.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# tekken.json names no special tokens. Its pattern is the right one, though transformers warns of every Mistral's.
_TEKKEN_SETTINGS: dict[str, Any] = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "add_bos_token": True,
    "fix_mistral_regex": False,
}


@dataclass(frozen=True, eq=False)
class TextFormat:
    """What a model's small files say."""

    tokenizer: Tokenizer
    template: ChatTemplate
    generation: GenerationConfig
    eos_token_ids: frozenset[int]
    speech: SpeechVocabulary | None  # If the model transcribes.
    reasoning: Markers | None  # If it can think.


def read_text_formats(
    settings: LlmSettings, checkpoint: Checkpoint, processor: MediaProcessor | None, adapters: Sequence[Adapter]
) -> list[TextFormat]:
    """The base's, and then each adapter's. Those whose files say the same are one object."""
    reader = _Reader(settings, checkpoint, processor)
    return [reader.base, *map(reader.format_of, adapters)]


class _Reader:
    """Reads the base's files, and lays over them those that a trainer saved with an adapter."""

    def __init__(self, settings: LlmSettings, checkpoint: Checkpoint, processor: MediaProcessor | None) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        self._processor = processor
        self._config = checkpoint.parsed_config(AutoConfig.for_model)
        generation = read_generation_config(settings, checkpoint)
        if not _has_vocabulary(checkpoint):
            raise StartupError(f"{checkpoint.name} has no tokenizer.json")
        self._hf_tokenizer = _load_tokenizer(checkpoint)
        self._vocabulary = self._hf_tokenizer.get_vocab()
        self._controls = _controls(self._hf_tokenizer)  # Before a `Tokenizer` adds to them.
        self._speech = None
        if processor and processor.transcribes:
            self._speech = SpeechVocabulary.of(self._vocabulary, checkpoint)
            if settings.override_generation_config:
                raise StartupError(
                    f"--override-generation-config is for chat models, and {checkpoint.name} transcribes"
                )
        built_in = processor and processor.chat_template
        last_resort = self._hf_tokenizer.chat_template or built_in or tekken_template(checkpoint)
        self._template = find_template(checkpoint, settings.chat_template, last_resort)
        self._formats: list[tuple[object, TextFormat]] = []  # Each with all that it was made from.
        self.base = self._format(self._hf_tokenizer, self._vocabulary, self._template, generation)

    def format_of(self, adapter: Adapter) -> TextFormat:
        if adapter.folder == self._checkpoint.folder:
            return self.base
        own = Checkpoint(adapter.name, adapter.folder)
        self._report_media_settings(own)
        hf_tokenizer = self._tokenizer_of(own)
        vocabulary = self._vocabulary if hf_tokenizer is self._hf_tokenizer else hf_tokenizer.get_vocab()
        if self._speech:
            self._check_speech_files(own, vocabulary)
            return self.base
        generation = self.base.generation
        if own.read_json(GENERATION_FILE):
            generation = read_generation_config(self._settings, own)
        found = self._format(hf_tokenizer, vocabulary, self._template_of(own), generation)
        if found is not self.base:
            logger.info("the adapter %s has its own tokenizer, chat template or generation config", own.name)
        return found

    def _format(
        self, hf_tokenizer: Any, vocabulary: dict[str, int], source: TemplateSource | None, generation: GenerationConfig
    ) -> TextFormat:
        origin = (vocabulary, hf_tokenizer.bos_token, hf_tokenizer.eos_token, source, generation)
        if known := next((found for other, found in self._formats if other == origin), None):
            return known
        template = self._chat_template(hf_tokenizer, vocabulary, source)
        listed = generation.eos_token_id
        eos = self._configured_eos() if listed is None else _as_set(listed)
        tokenizer = self._tokenizer(hf_tokenizer, vocabulary, template.markers)
        eos |= _as_set(hf_tokenizer.eos_token_id)
        made = TextFormat(tokenizer, template, generation, eos, self._speech, self._markers(template, tokenizer))
        self._formats.append((origin, made))
        return made

    def _configured_eos(self) -> frozenset[int]:
        """Gemma's configs name the end of a turn only at their top, and most others only with the text model."""
        at_top = getattr(self._config, "eos_token_id", None)
        return _as_set(at_top) | _as_set(self._config.get_text_config().eos_token_id)

    def _chat_template(
        self, hf_tokenizer: Any, vocabulary: dict[str, int], source: TemplateSource | None
    ) -> ChatTemplate:
        settings = self._settings
        controls = self._controls if hf_tokenizer is self._hf_tokenizer else _controls(hf_tokenizer)
        thinking = find_reasoning_format(
            source.jinja if source else "", controls, vocabulary, settings.reasoning_parser
        )
        variables = settings.default_chat_template_kwargs
        template = ChatTemplate(source, hf_tokenizer.apply_chat_template, self._processor, variables, thinking)
        names = template.call_format.parser_names
        if settings.tool_call_parser and settings.tool_call_parser not in names:
            message = "ignoring --tool-call-parser %s: by its chat template, this model's calls are those of %s"
            logger.warning(message, settings.tool_call_parser, names[0])
        return template

    def _tokenizer(self, hf_tokenizer: Any, vocabulary: dict[str, int], markers: frozenset[str]) -> Tokenizer:
        """An adapter shares the base's, unless it has other tokens, or its template makes markers of other tokens."""
        if self._formats and vocabulary == self._vocabulary:
            differing = (markers ^ self.base.template.markers) - self._controls
            if differing.isdisjoint(vocabulary):
                return self.base.tokenizer
            hf_tokenizer = _load_tokenizer(self._checkpoint)
        return _take_over(hf_tokenizer, self._processor, markers)

    def _markers(self, template: ChatTemplate, tokenizer: Tokenizer) -> Markers | None:
        if not (form := template.reasoning_format):
            return None
        return Markers.of(
            form, tokenizer, are_expected=form.is_in(template.jinja) or bool(self._settings.reasoning_parser)
        )

    def _tokenizer_of(self, own: Checkpoint) -> Any:
        if not _has_vocabulary(own):
            eos_token = own.read_json("tokenizer_config.json").get("eos_token")
            if isinstance(eos_token, str) and eos_token != self._hf_tokenizer.eos_token:
                logger.warning("the adapter %s has no tokenizer.json, so its eos_token is not used", own.name)
            return self._hf_tokenizer
        try:
            return _load_tokenizer(own, config=self._config)
        except Exception as error:  # Each kind of damage has its own.
            cause = " ".join(str(error).split())[:200]
            raise StartupError(f"the adapter {own.name} has a tokenizer that cannot be read: {cause}") from None

    def _template_of(self, own: Checkpoint) -> TemplateSource | None:
        """A copy of the base tokenizer's template does not displace the base processor's, which knows media."""
        jinja = saved_template(own)
        bases = (default_template(self._hf_tokenizer.chat_template), saved_template(self._checkpoint))
        if jinja is None or jinja in bases:
            return self._template
        if self._template and self._template.is_flag:
            logger.warning("--chat-template replaces the chat template of the adapter %s", own.name)
            return self._template
        return TemplateSource(jinja, is_flag=False)

    def _check_speech_files(self, own: Checkpoint, vocabulary: dict[str, int]) -> None:
        if vocabulary != self._vocabulary:
            raise StartupError(f"the adapter {own.name} has its own vocabulary, which transcription cannot use")
        _report_unused(
            own, GENERATION_FILE, own.read_json(GENERATION_FILE), self._checkpoint.read_json(GENERATION_FILE)
        )

    def _report_media_settings(self, own: Checkpoint) -> None:
        _report_unused(own, "media processor", processor_settings(own), processor_settings(self._checkpoint))


def _report_unused(adapter: Checkpoint, title: str, own: dict[str, Any], bases: dict[str, Any]) -> None:
    keys = [key for key in sorted(own.keys() & bases.keys()) if not key.endswith(("_type", "_class", "_version"))]
    if changed := ", ".join(f"{key}: {own[key]}"[:80] for key in keys if own[key] != bases[key]):
        logger.warning("the adapter %s is served with the base's %s, not with its own %s", adapter.name, title, changed)


def _has_vocabulary(checkpoint: Checkpoint) -> bool:
    return any((checkpoint.folder / name).exists() for name in (*_VOCABULARY_FILES, TEKKEN_FILE))


def _load_tokenizer(checkpoint: Checkpoint, **options: Any) -> Any:
    """Always one of the `tokenizers` library. transformers would take mistral-common's wherever that is installed."""
    if not any((checkpoint.folder / name).exists() for name in _VOCABULARY_FILES):
        return PreTrainedTokenizerFast.from_pretrained(checkpoint.folder, **_TEKKEN_SETTINGS)
    if (checkpoint.folder / TEKKEN_FILE).exists():  # Some were converted from it with another model's pattern.
        options["fix_mistral_regex"] = True
    return AutoTokenizer.from_pretrained(checkpoint.folder, mistral_format=False, trust_remote_code=False, **options)


def _controls(hf_tokenizer: Any) -> frozenset[str]:
    return frozenset(token.content for token in hf_tokenizer.added_tokens_decoder.values() if token.special)


def _take_over(hf_tokenizer: Any, processor: MediaProcessor | None, markers: frozenset[str]) -> Tokenizer:
    """Media placeholders and Whisper's timestamps are control tokens, even where the checkpoint does not say so."""
    if not processor:
        return Tokenizer(hf_tokenizer.backend_tokenizer, markers=markers)
    controls = hf_tokenizer.get_added_vocab() if processor.transcribes else processor.placeholders.values()
    return Tokenizer(hf_tokenizer.backend_tokenizer, controls, markers.union(processor.answer_markers))


def _as_set(ids: int | list[int] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())
