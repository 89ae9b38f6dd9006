"""The flags of `triptych transcribe`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from triptych_cli.flags import UsageError
from triptych_cli.rest import ServerSettings
from triptych_common.settings import one_of, setting

RESPONSE_FORMATS = {"txt": "text", "srt": "srt", "vtt": "vtt", "json": "verbose_json"}
"""The API's name for each --format, which is also its files' extension."""


@dataclass(frozen=True, kw_only=True)
class TranscribeSettings(ServerSettings):
    """The server, how it is to hear the recordings, and what is written."""

    format: str = setting("", one_of(*RESPONSE_FORMATS), "FORMAT", "txt, srt, vtt or json. Default: OUT's, or txt.")
    language: str = setting("", str, "CODE", "The language spoken, such as de. Default: detected.")
    prompt: str = setting("", str, "TEXT", "Text whose spelling and style the transcript should follow.")
    hotwords: str = setting("", str, "TEXT", "Names and terms to expect.")
    translate: bool = setting(False, bool, "", "Write English, whatever is spoken.")
    word_times: bool = setting(False, bool, "", "List each word with its times. The format is then json.")
    overwrite: bool = setting(False, bool, "", "Replace transcripts that exist.")

    def for_output(self, output_file: Path | None) -> Self:
        """The same settings with a format, which the file's name or --word-times gives if --format does not."""
        extension = output_file.suffix[1:].lower() if output_file else ""
        implied = extension if extension in RESPONSE_FORMATS else "json" if self.word_times else "txt"
        chosen = self.format or implied
        if self.word_times and chosen != "json":
            raise UsageError(f"--word-times needs the format json, not {chosen}")
        return replace(self, format=chosen)
