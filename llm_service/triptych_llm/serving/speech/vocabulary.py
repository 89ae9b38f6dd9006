"""Whisper's control tokens, and the ways in which callers name its languages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from langcodes import Language
from langcodes.data_dicts import MACROLANGUAGES
from langcodes.tag_parser import LanguageTagError
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from triptych_common.errors import InvalidRequest, StartupError, Unsupported, quoted
from triptych_common.models.checkpoint import Checkpoint

_MULTILINGUAL_SIZE = 51_865
_DETECT = ("", "auto", "und")
_NAMES = TO_LANGUAGE_CODE | {"farsi": "fa", "filipino": "tl", "slovene": "sl", "bangla": "bn", "bokmål": "no"}
_WHISPER_CODES = {"jv": "jw", "fil": "tl"}  # Where they are not the standard ones.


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
        return cls(end, start, previous, transcribe, translate, no_timestamps, languages, suppressed, latest_start)

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def language_code(self, text: str) -> str:
        """Whisper's code for an ISO 639 code, a tag such as pt-BR, or an English name. Empty means: detect it."""
        name = re.split(r"(?<=.)[-_.@(]", text.strip().lower(), maxsplit=1)[0].strip()  # Without region or script.
        if name in _DETECT:
            return "" if self.languages else "en"
        for code in _codes(name):
            if code in (self.languages or ["en"]):
                return code
        if not self.languages:
            raise Unsupported("This model knows only English.", "language")
        known = " ".join(self.languages)
        raise InvalidRequest(f"Unknown language {quoted(text)}; use auto or one of {known}.", "language")


def _codes(name: str) -> list[str]:
    """The codes that Whisper may have for a language, the closest first. The last is that of its macrolanguage."""
    given = _NAMES.get(name, name)
    try:
        standard = Language.get(given).language or ""
    except LanguageTagError:
        return []
    return [given, _WHISPER_CODES.get(standard, standard), MACROLANGUAGES.get(standard, "")]


def language_name(code: str) -> str:
    return str(LANGUAGES.get(code, ""))
