"""The ways in which callers name a language. The server knows each by Whisper's code."""

import re
from collections.abc import Collection

from langcodes import Language
from langcodes.data_dicts import MACROLANGUAGES
from langcodes.tag_parser import LanguageTagError
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from triptych_common.errors import InvalidRequest, quoted

_DETECT = ("", "auto", "und")
_NAMES = TO_LANGUAGE_CODE | {"farsi": "fa", "filipino": "tl", "slovene": "sl", "bangla": "bn", "bokmål": "no"}
_WHISPER_CODES = {"jv": "jw", "fil": "tl"}  # Where they are not the standard ones.


def find_language(text: str, known: Collection[str] = LANGUAGES) -> str | None:
    """The known code for an ISO 639 code, a tag such as pt-BR, or an English name. Empty means: detect it."""
    name = re.split(r"(?<=.)[-_.@(]", text.strip().lower(), maxsplit=1)[0].strip()  # Without region or script.
    return "" if name in _DETECT else next((code for code in _codes(name) if code in known), None)


def read_language(text: str, known: Collection[str]) -> str:
    """Like `find_language`, for a request's field. Raises InvalidRequest."""
    if (code := find_language(text, known)) is None:
        raise InvalidRequest(f"Unknown language {quoted(text)}; use auto or one of {' '.join(known)}.", "language")
    return code


def language_name(code: str) -> str:
    """In English, in lower case."""
    return str(LANGUAGES.get(code, ""))


def _codes(name: str) -> list[str]:
    """The codes that Whisper may have for a language, the closest first. The last is that of its macrolanguage."""
    given = _NAMES.get(name, name)
    try:
        standard = Language.get(given).language or ""
    except LanguageTagError:
        return []
    return [given, _WHISPER_CODES.get(standard, standard), MACROLANGUAGES.get(standard, "")]
