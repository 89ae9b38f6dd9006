"""The formats `srt` and `vtt`."""

import html
import re
from collections.abc import Iterable

from triptych.v1 import llm_pb2 as pb
from triptych_gateway.openai.audio.cues import Cue, CueBuilder

_SRT_TAG_START = re.compile(r"<(?=[A-Za-z/])|\{(?=\\)")


class Subtitles:
    """Writes a subtitle file as its segments come. The texts that `add` and `finish` return, joined, are the file."""

    def __init__(self, response_format: str, duration_s: float) -> None:
        self._is_vtt = response_format == "vtt"
        self._builder = CueBuilder(duration_s)
        self._header = "WEBVTT\n\n" if self._is_vtt else ""
        self._num_cues = 0

    def add(self, segment: pb.Segment) -> str:
        return self._written(self._builder.add(segment))

    def finish(self) -> str:
        return self._written(self._builder.finish())

    def _written(self, cues: Iterable[Cue]) -> str:
        header, self._header = self._header, ""
        return header + "".join(map(self._block, cues))

    def _block(self, cue: Cue) -> str:
        self._num_cues += 1
        text = "\n".join(cue.lines).replace("-->", "→")  # An arrow would start another cue.
        if self._is_vtt:
            return f"{_times(cue, '.')}\n{html.escape(text, quote=False)}\n\n"
        text = _SRT_TAG_START.sub("\\g<0>\N{WORD JOINER}", text)  # SRT has no escapes, but this ends a tag unseen.
        return f"{self._num_cues}\n{_times(cue, ',')}\n{text}\n\n"


def _times(cue: Cue, decimal_mark: str) -> str:
    def clock(ms: int) -> str:
        return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{decimal_mark}{ms % 1000:03}"

    return f"{clock(cue.start_ms)} --> {clock(cue.end_ms)}"
