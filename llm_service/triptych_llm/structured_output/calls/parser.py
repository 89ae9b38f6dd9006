"""Splits an answer, as it comes, into text and calls."""

from collections.abc import Mapping

from triptych_llm.structured_output.calls.base import CallFormat
from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.calls.stream import CallDelta, CallStream, Reading

_BETWEEN_CALLS = "; \t\r\n"


class CallParser:
    """Finds the tool calls in one answer, in linear time.

    Text is held back while it could start a call. What turns out not to be a call to a known tool stays text. Where a
    call goes wrong after it has begun, its arguments stay unfinished, and the rest is text.
    """

    def __init__(self, form: CallFormat, tools: Mapping[str, ParameterTypes]) -> None:
        self._form = form
        self._stream = CallStream(tools, form.new_id)
        self._text: list[str] = []
        self._reading = self._tagged_answer() if form.opener else self._bare_answer()

    @property
    def has_whole_calls(self) -> bool:
        return 0 < self._stream.num_begun == self._stream.num_ended

    def add(self, text: str, last: bool) -> tuple[str, list[CallDelta]]:
        self._stream.feed(text, last)
        next(self._reading, None)
        text = "".join(self._text)
        self._text.clear()
        return text, self._stream.take_deltas()

    def _bare_answer(self) -> Reading[None]:
        """Calls come only at the start."""
        while (yield from self._call()):
            pass
        while char := (yield from self._stream.next()):
            self._text.append(char)

    def _tagged_answer(self) -> Reading[None]:
        stream = self._stream
        opener = self._form.opener
        space: list[str] = []  # It is dropped if a call follows.
        while text := (yield from stream.take_start_of(opener)) or (yield from stream.next()):
            if text.isspace():
                space.append(text)
                continue
            if text != opener or not (yield from self._call()):
                self._text += [*space, text]
            space.clear()
        if not stream.num_begun:
            self._text += space

    def _call(self) -> Reading[bool]:
        """Reads a call and the markup after it. If none comes next, it leaves everything unread."""
        stream = self._stream
        start = stream.position
        if not (yield from self._form.read(stream)):
            stream.position = start
            return False
        yield from self._between_calls()
        return True

    def _between_calls(self) -> Reading[None]:
        """Skips separators and closers, and a closer that the answer's end cuts short."""
        stream = self._stream
        while True:
            yield from stream.take_while(_BETWEEN_CALLS.__contains__)
            start = stream.position
            skipped = yield from stream.take_start_of(self._form.closer)
            if not skipped or (skipped != self._form.closer and (yield from stream.peek())):
                stream.position = start
                return
