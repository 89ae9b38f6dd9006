"""Splits an output, as it comes, into thinking and answer."""

import enum
from collections.abc import Container
from dataclasses import dataclass

from triptych_llm.reasoning.formats import ReasoningFormat
from triptych_llm.tokenizer import Tokenizer

MAX_GAP = "\n\n"  # Between the thinking and the answer.

# What stands for a marker's token in the text. Nothing decodes to a lone surrogate.
_OPENER_TOKEN = "\ud800"
_CLOSER_TOKEN = "\ud801"


class Phase(enum.Enum):
    """Where an output stands."""

    UNDECIDED = enum.auto()  # It may still open its thinking.
    OPENED = enum.auto()  # Only markup has followed the opener.
    THINKING = enum.auto()
    GAP = enum.auto()  # Only line breaks have followed the closer.
    ANSWER = enum.auto()

    @property
    def is_thinking(self) -> bool:
        return self in (Phase.OPENED, Phase.THINKING)


@dataclass(frozen=True)
class Markers:
    """A format with one model's tokens. Where a marker has a token, the same characters in other tokens are text."""

    form: ReasoningFormat
    opener_id: int | None
    closer_id: int | None
    are_expected: bool = True  # False if only the vocabulary has them, as for Mistral's models that do not think.

    @classmethod
    def of(cls, form: ReasoningFormat, tokenizer: Tokenizer, are_expected: bool = True) -> "Markers":
        return cls(form, tokenizer.control_id(form.opener), tokenizer.control_id(form.closer), are_expected)

    @property
    def token_ids(self) -> frozenset[int]:
        return frozenset(each for each in (self.opener_id, self.closer_id) if each is not None)


class ReasoningParser:
    """Follows one output, a token at a time. `copy.copy` gives one that goes on by itself.

    Text is held back while it could be markup. The line breaks around the thinking are markup. A marker that comes
    anywhere else than in its place is text.
    """

    def __init__(self, markers: Markers, phase: Phase, splits: bool = True, silent_ids: Container[int] = ()) -> None:
        """Unless it `splits`, it only counts. Out of place, a marker among `silent_ids` has no text."""
        self.markers = markers
        self.splits = splits
        self.phase = phase
        self.held = ""
        self.num_tokens = 0  # Of the thinking with its markers. They are the output's first.
        self.gap = MAX_GAP  # What may still come of it.
        self._silent_ids = silent_ids
        self._opener = markers.form.opener if markers.opener_id is None else _OPENER_TOKEN
        self._closer = markers.form.closer if markers.closer_id is None else _CLOSER_TOKEN
        self._label = ""  # While it may still come.
        self._num_read = 0

    def add(self, token_id: int, text: str, is_last: bool = False) -> tuple[str, str]:
        """Takes a token with its text, and gives the thinking and the answer that can be sent now."""
        self._num_read += 1
        split = self._split(self._marked(token_id, text), is_last)
        return split if self.splits else ("", text)

    def _marked(self, token_id: int, text: str) -> str:
        form = self.markers.form
        if token_id == self.markers.opener_id:
            marker = form.opener
            stand_in = _OPENER_TOKEN
            before = self.held + text.removesuffix(marker)
            is_in_place = self.phase in (Phase.UNDECIDED, Phase.OPENED) and not before.strip()
        elif token_id == self.markers.closer_id:
            marker = form.closer
            stand_in = _CLOSER_TOKEN
            is_in_place = self.phase.is_thinking
        else:
            return text
        if is_in_place:
            return text.removesuffix(marker) + stand_in
        return text.removesuffix(marker) if token_id in self._silent_ids else text

    def _split(self, text: str, is_last: bool) -> tuple[str, str]:
        if self.phase is Phase.ANSWER:
            return "", text
        if self.phase is Phase.GAP:
            return "", self._skip_gap(text)
        text = self.held + text
        self.held = ""
        if self.phase is not Phase.THINKING:
            start = text.lstrip()
            if start.startswith(self._opener):  # Some models write it although the prompt has.
                text = start.removeprefix(self._opener)
                self.phase = Phase.OPENED
                self._label = self.markers.form.label
            elif self.phase is Phase.UNDECIDED:
                return "", self._without_thinking(text, could_open=self._opener.startswith(start) and not is_last)
        return self._think(text, is_last)

    def _without_thinking(self, text: str, could_open: bool) -> str:
        if could_open:
            self.held = text
            return ""
        self.phase = Phase.ANSWER
        return text

    def _think(self, text: str, is_last: bool) -> tuple[str, str]:
        self.num_tokens = self._num_read
        thinking, closer, rest = text.partition(self._closer)
        is_over = is_last or bool(closer)
        if self.phase is Phase.OPENED:
            if self._label and self._label.startswith(thinking) and not is_over:
                self.held = thinking
                return "", ""
            thinking = "" if self._label.startswith(thinking) else thinking.removeprefix(self._label).lstrip("\n")
            self._label = ""
        if closer:
            self.phase = Phase.GAP
            return thinking.rstrip("\n"), self._skip_gap(rest) if rest else ""
        partial = "" if is_last else _beginning_of(self._closer, thinking)
        ready = thinking.removesuffix(partial).rstrip("\n")
        self.held = thinking.removeprefix(ready)
        if ready:
            self.phase = Phase.THINKING
        return ready, ""

    def _skip_gap(self, text: str) -> str:
        if text and self.gap.startswith(text):
            self.gap = self.gap.removeprefix(text)
            return ""
        self.phase = Phase.ANSWER
        return text


def _beginning_of(marker: str, text: str) -> str:
    """The longest end of the text with which the marker begins."""
    return next(marker[:length] for length in reversed(range(len(marker))) if text.endswith(marker[:length]))
