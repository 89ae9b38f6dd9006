"""Reads what a chat model says about one window: perhaps a lead that names the language, and then the text."""

import statistics
from collections.abc import Iterable

from triptych_llm.engine.sequence_state import TokenOutput
from triptych_llm.serving.speech.events import Scores, compression_ratio

_MAX_LEAD_TOKENS = 24


class WindowReader:
    """Takes an answer's tokens as they come, and gives its text without the lead and the space before it.

    An answer whose lead does not end in time has none, and all of it is text.
    """

    def __init__(self, lead_end_id: int | None, expects_lead: bool) -> None:
        self.lead = ""
        self.text = ""
        self.token_ids: list[int] = []
        self.is_truncated = False
        self._lead_end_id = lead_end_id
        self._is_in_lead = expects_lead and lead_end_id is not None
        self._held = ""
        self._logprobs: list[float] = []

    def begin_with(self, text: str, token_ids: Iterable[int]) -> None:
        """Takes the start of the answer, with which the prompt ends."""
        self._held = text
        self.token_ids += token_ids
        self._is_in_lead = False

    def add(self, tokens: Iterable[TokenOutput]) -> str:
        """Returns the new text."""
        for token in tokens:
            self._add(token)
        if self._is_in_lead:
            return ""
        new = self._held if self.text else self._held.lstrip()
        self._held = ""
        self.text += new
        return new

    def scores(self, temperature: float) -> Scores:
        return Scores(temperature, statistics.fmean(self._logprobs or [0]), compression_ratio(self.text), 0.0)

    def _add(self, token: TokenOutput) -> None:
        self.token_ids.append(token.token_id)
        self._logprobs += (logprob for _, logprob in token.logprobs)
        self.is_truncated = token.finish_reason == "length"
        if token.token_id != self._lead_end_id:
            self._held += token.text
        elif self._is_in_lead:
            self.lead = self._held
            self._held = ""
        if token.token_id == self._lead_end_id or token.finish_reason or len(self.token_ids) >= _MAX_LEAD_TOKENS:
            self._is_in_lead = False
