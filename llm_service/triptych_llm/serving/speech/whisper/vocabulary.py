"""Whisper's control tokens, and its alignment heads."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES

from triptych_common.errors import StartupError, Unsupported
from triptych_common.models.checkpoint import Checkpoint
from triptych_llm.serving.speech.languages import find_language, read_language

_MULTILINGUAL_SIZE = 51_865


@dataclass(frozen=True)
class SpeechVocabulary:
    """The ids of a Whisper checkpoint's control tokens."""

    end: int  # Every token below it is text.
    start: int
    previous: int
    transcribe: int
    translate: int
    no_timestamps: int
    languages: Mapping[str, int]  # By code. Empty for an English-only model, which is told no language or task.
    suppressed: tuple[int, ...]
    latest_start: int | None  # Of a window's first timestamp, in ticks.
    alignment_heads: tuple[tuple[int, int], ...] = ()  # Of cross-attention, each as its layer and its number.

    @classmethod
    def of(cls, ids: Mapping[str, int], checkpoint: Checkpoint) -> "SpeechVocabulary":
        """Reads them from the tokenizer, since many fine-tunes have no generation_config.json."""
        settings = checkpoint.config | checkpoint.read_json("generation_config.json")
        names = ("endoftext", "startoftranscript", "startofprev", "transcribe", "translate", "notimestamps")
        if missing := [name for name in names if f"<|{name}|>" not in ids]:
            raise StartupError(f"the tokenizer of {checkpoint.name} has no <|{missing[0]}|>")
        end, start, previous, transcribe, translate, no_timestamps = (ids[f"<|{name}|>"] for name in names)
        multilingual = settings.get("is_multilingual", settings["vocab_size"] >= _MULTILINGUAL_SIZE)
        languages = {code: ids[f"<|{code}|>"] for code in LANGUAGES if multilingual and f"<|{code}|>" in ids}
        suppressed = (*(settings.get("suppress_tokens") or ()), no_timestamps)
        latest_start = settings.get("max_initial_timestamp_index", 50)
        controls = end, start, previous, transcribe, translate, no_timestamps
        return cls(*controls, languages, suppressed, latest_start, _alignment_heads(settings))

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def opening(self, language: str, translate: bool) -> list[int]:
        """The tokens with which every transcript begins."""
        if not self.languages:
            return [self.start]
        return [self.start, self.languages[language], self.translate if translate else self.transcribe]

    def language_code(self, text: str) -> str:
        """The code of a request's `language`. Empty means: detect it."""
        if self.languages:
            return read_language(text, self.languages)
        if find_language(text, ["en"]) is None:
            raise Unsupported("This model knows only English.", "language")
        return "en"


def _alignment_heads(settings: Mapping[str, Any]) -> tuple[tuple[int, int], ...]:
    """Those that the checkpoint names, or else all in the last half of its layers, as in its makers' code.

    A distilled model may still name heads of its teacher's that it lacks.
    """
    num_layers = settings["decoder_layers"]
    heads = list(itertools.product(range(num_layers), range(settings["decoder_attention_heads"])))
    named = [head for head in heads if list(head) in (settings.get("alignment_heads") or ())]
    return tuple(named or (head for head in heads if head[0] >= num_layers // 2))
