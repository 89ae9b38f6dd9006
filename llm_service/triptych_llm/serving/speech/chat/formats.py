"""How each family of chat models is asked for a transcript, as its makers ask, and how it answers."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar

from transformers.models.whisper.tokenization_whisper import LANGUAGES

from triptych_common.errors import Unsupported
from triptych_llm.request import SpeechRequest
from triptych_llm.serving.speech.languages import find_language, language_name
from triptych_llm.tokenizer import Tokenizer


class TranscriptionFormat(ABC):
    """A family's prompt for one window of a recording. Its record in triptych_common names the class."""

    max_window_s: ClassVar[int]  # The longest recording that its makers give it at once.
    languages: ClassVar[Collection[str]]  # The codes of those that it can be told.
    lead_end: ClassVar[str] = ""  # The token after a lead, in which the model names the language before it transcribes.

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @abstractmethod
    def prompt(self, request: SpeechRequest) -> tuple[list[int], list[int]]:
        """The tokens before the window's embeddings, and those after. It refuses what the model cannot be asked.

        The request's language is empty or one of `languages`.
        """

    def language_in(self, lead: str) -> str:
        """The code of the language that a lead names, or empty."""
        return ""


def format_class(name: str) -> type[TranscriptionFormat]:
    """`name` is a family's `transcription`."""
    found: type[TranscriptionFormat] = pkgutil.resolve_name(f"{__package__}.{name}")
    return found


class Qwen3AsrFormat(TranscriptionFormat):
    """Hotwords and the prompt are the system message. The answer starts `language German<asr_text>`, if not given."""

    max_window_s = 1200
    languages = (
        *("ar", "cs", "da", "de", "el", "en", "es", "fa", "fi", "fr", "hi", "hu", "id", "it", "ja"),
        *("ko", "mk", "ms", "nl", "pl", "pt", "ro", "ru", "sv", "th", "tl", "tr", "vi", "yue", "zh"),
    )
    lead_end = "<asr_text>"

    def prompt(self, request: SpeechRequest) -> tuple[list[int], list[int]]:
        if request.translate:
            raise Unsupported("Qwen3-ASR does not translate: it writes the language that is spoken.", "model")
        context = self._tokenizer.escape_data("\n".join(filter(None, (request.hotwords, request.prompt))))
        before = f"<|im_start|>system\n{context}<|im_end|>\n<|im_start|>user\n<|audio_start|>"
        after = "<|audio_end|><|im_end|>\n<|im_start|>assistant\n"
        if code := request.language:
            after += f"language {'Filipino' if code == 'tl' else language_name(code).title()}{self.lead_end}"
        return self._tokenizer.encode(before), self._tokenizer.encode(after)

    def language_in(self, lead: str) -> str:
        """Where nobody speaks, the model says `language None`."""
        return find_language(lead.strip().removeprefix("language").partition(",")[0]) or ""


class VoxtralFormat(TranscriptionFormat):
    """Transcription has a control token of its own. Translation is asked for in words, as in chat."""

    max_window_s = 1800
    languages = tuple(code for code in LANGUAGES if len(code) == 2 and code != "jw")  # It takes any of ISO 639-1.

    def prompt(self, request: SpeechRequest) -> tuple[list[int], list[int]]:
        for name, text in (("prompt", request.prompt), ("hotwords", request.hotwords)):
            if text.strip():
                raise Unsupported(f"Voxtral transcribes without `{name}`; leave it out, or ask in chat.", name)
        if request.translate:
            speech = f"{language_name(request.language).title()} speech".lstrip()
            after = f"Translate this {speech} into English. Write only the translation.[/INST]"
        else:
            after = f"[/INST]lang:{request.language}[TRANSCRIBE]" if request.language else "[/INST][TRANSCRIBE]"
        return self._tokenizer.encode("<s>[INST][BEGIN_AUDIO]"), self._tokenizer.encode(after)
