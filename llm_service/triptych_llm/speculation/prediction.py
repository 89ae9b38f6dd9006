"""A caller's prediction of the answer: drafts from it, and the count of its tokens that came true."""

import copy
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from triptych_llm.reasoning.parser import Phase, ReasoningParser
from triptych_llm.speculation.alignment import COMPARED_BYTES, Alignment, IndexedText
from triptych_llm.speculation.sources import NO_DRAFT, Draft
from triptych_llm.speculation.spelling import Spelling

_BYTES_PER_TOKEN = 12  # So many that what is tokenized at once lasts for several drafts.
_CUT_TOKENS = 2  # The last of a text that was cut, which might be others if it went on.


class Prediction:
    """What all choices of a request share. Making it takes time in proportion to the text."""

    def __init__(self, text: str, spelling: Spelling, reasoning: ReasoningParser | None = None) -> None:
        """`reasoning` is at the output's start. Thinking that it splits off is no part of what is predicted."""
        tokenizer = spelling.tokenizer
        self.spelling = spelling
        self.reasoning = copy.copy(reasoning) if reasoning and reasoning.splits else None
        self.token_counts = Counter(tokenizer.encode(tokenizer.escape_answer(text)))
        self.num_tokens = self.token_counts.total()
        self.indexed = IndexedText(text.encode().replace(b"\r", b""))
        self.has_crlf = "\r\n" in text


class _Reader:
    """Aligns one output with a prediction, a token at a time. It passes over thinking and carriage returns."""

    def __init__(self, prediction: Prediction) -> None:
        self.alignment = Alignment(prediction.indexed)
        self._prediction = prediction
        self._reasoning = copy.copy(prediction.reasoning)
        self._writes_crlf = prediction.has_crlf
        self._last_byte = b""

    @property
    def is_answering(self) -> bool:
        return self._reasoning is None or self._reasoning.phase is Phase.ANSWER

    def add(self, token_id: int) -> bytes | None:
        """Gives the bytes that were compared, or None for a token that is no part of the answer's text."""
        text = self._prediction.spelling.text(token_id)
        if self._reasoning and not self.is_answering:
            self._reasoning.add(token_id, text.decode(errors="replace"))
        if not (text and self.is_answering):
            return None
        if b"\n" in text:
            self._writes_crlf = b"\r\n" in self._last_byte + text
        self._last_byte = text[-1:]
        if piece := text.replace(b"\r", b""):
            self.alignment.add(piece)
        return piece

    def expected(self, num_bytes: int) -> list[int]:
        """The tokens of about this many of the next bytes, with the line ends that the answer has used."""
        whole = self._prediction.indexed.text
        start = self.alignment.position
        text = whole[start : start + num_bytes]
        if self._writes_crlf or self._last_byte == b"\r":
            text = text.replace(b"\n", b"\r\n")
        token_ids = self._prediction.spelling.tokens(text.removeprefix(b"\r") if self._last_byte == b"\r" else text)
        return token_ids if start + num_bytes >= len(whole) else token_ids[:-_CUT_TOKENS] or token_ids


class PredictionSource:
    """Drafts what comes next in the prediction. While its place there is in doubt, the drafts are short."""

    def __init__(self, prediction: Prediction, output_start: int) -> None:
        """`output_start` is the index of the output's first token."""
        self._reader = _Reader(prediction)
        self._num_read = output_start
        self._expected: deque[int] = deque()

    def guess(self, token_ids: Sequence[int], most: int) -> Draft:
        reader = self._reader
        for token_id in token_ids[self._num_read :]:
            reader.add(token_id)
            if self._expected and self._expected.popleft() != token_id:
                self._expected.clear()
        self._num_read = len(token_ids)
        if not reader.is_answering or reader.alignment.evidence_bits < 1:
            return NO_DRAFT
        if not reader.alignment.is_sure:
            most = min(most, int(reader.alignment.evidence_bits))
        if len(self._expected) < most:
            self._expected = deque(reader.expected((most + _CUT_TOKENS) * _BYTES_PER_TOKEN))
        return Draft(list(self._expected)[:most])


class PredictionTally:
    """Counts the prediction's tokens that one answer has, in the stretches where the two surely agree.

    It reads only the output, so the count does not depend on which drafts a step had room for.
    """

    def __init__(self, prediction: Prediction) -> None:
        self.num_accepted = 0
        self._prediction = prediction
        self._reader = _Reader(prediction)
        self._accepted: Counter[int] = Counter()
        self._in_doubt: deque[tuple[int, int]] = deque(maxlen=COMPARED_BYTES)  # The last tokens, with their sizes.

    @property
    def num_unused(self) -> int:
        return self._prediction.num_tokens - self.num_accepted

    def add(self, token_ids: Iterable[int]) -> int:
        """Takes the output's next tokens, and says how many more are accepted now."""
        before = self.num_accepted
        for token_id in token_ids:
            if (piece := self._reader.add(token_id)) is None:
                continue
            self._in_doubt.append((token_id, len(piece)))
            if self._reader.alignment.is_sure:
                self._accept_last(self._reader.alignment.num_matched)
        return self.num_accepted - before

    def _accept_last(self, num_bytes: int) -> None:
        for token_id, size in reversed(self._in_doubt):
            if (num_bytes := num_bytes - size) < 0:
                break
            if self._accepted[token_id] < self._prediction.token_counts[token_id]:
                self._accepted[token_id] += 1
                self.num_accepted += 1
        self._in_doubt.clear()
