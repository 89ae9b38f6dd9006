"""Splits an answer, as it comes, into text and calls."""

import json
import re
import secrets
from collections.abc import Callable, Collection
from typing import NamedTuple

from triptych_llm.structured_output.call_format import CallFormat
from triptych_llm.structured_output.json_text import read_object

_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_FIRST_KEYS = ('{"name"', '{"type"', '{"arguments"', '{"parameters"')
_SPACE = re.compile(r"\s+")


class CallDelta(NamedTuple):
    """The next piece of a tool call."""

    index: int  # type: ignore[assignment]
    id: str = ""  # This and the name are only in a call's first piece.
    name: str = ""
    arguments: str = ""


class _Nesting:
    """Finds where a JSON object ends, in text that grows."""

    def __init__(self, depth: int = 0) -> None:
        self.scanned = 0
        self._depth = depth
        self._in_string = False
        self._escaped = False

    def closes(self, text: str) -> bool:
        """Whether the object ends within `text`. If so, `scanned` is just past the closing brace."""
        while self.scanned < len(text):
            char = text[self.scanned]
            self.scanned += 1
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = char == "\\" and not self._escaped
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return True
        return False


class CallParser:
    """Finds the tool calls in one answer.

    Text is held back while it could start a call. What turns out not to be a call to a known tool stays text.
    Each state is a method that takes what it can from `_held`, and says whether the next state should go on.
    """

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self.calls = 0
        self._form = form
        self._names = names
        self._state: Callable[[], bool] = self._in_text if form.opener else self._in_head
        self._held = ""
        self._opening = ""  # What led up to a possible call: the opener, and the space before it.
        self._nesting = _Nesting()
        self._text = ""
        self._deltas: list[CallDelta] = []

    @property
    def has_whole_calls(self) -> bool:
        return self.calls > 0 and self._state != self._in_arguments

    def add(self, text: str, last: bool) -> tuple[str, list[CallDelta]]:
        self._held += text
        while self._state():
            pass
        if last and self._state not in (self._in_tail, self._in_closer):
            rest = self._opening + self._held
            self._text += rest if rest.strip("; \n") or not self.calls else ""
        result = self._text, self._deltas
        self._text = ""
        self._deltas = []
        return result

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _enter(self, state: Callable[[], bool], depth: int = 0) -> bool:
        self._state = state
        self._nesting = _Nesting(depth)
        return True

    def _in_text(self) -> bool:
        if not (opener := self._form.opener):  # Bare calls come only at the start.
            self._text += self._take(len(self._held))
            return False
        before, found, _ = self._held.partition(opener)
        if not found:
            begun = next(size for size in range(len(opener), -1, -1) if before.endswith(opener[:size]))
            before = before[: len(before) - begun]
        self._text += self._take(len(before.rstrip()))
        if found:
            self._opening = self._take(self._held.index(opener) + len(opener))
        return bool(found) and self._enter(self._in_head)

    def _in_head(self) -> bool:
        if (head := _HEAD.match(self._held)) and head[1] in self._names:
            self._take(head.end())
            self._begin(head[1])
            return self._enter(self._in_arguments)
        start = _SPACE.sub("", self._held[:256])
        if head or not any(key.startswith(start) or start.startswith(key) for key in _FIRST_KEYS):
            return self._give_up()
        if not self._nesting.closes(self._held):
            return False
        call = read_object(self._held[: self._nesting.scanned]) or {}  # With its keys in another order, or fewer.
        arguments = call.get("arguments", call.get("parameters", {} if call.keys() <= {"name", "type"} else None))
        arguments = read_object(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name := call.get("name"), str) and name in self._names and isinstance(arguments, dict)):
            return self._give_up()
        self._take(self._nesting.scanned)
        self._begin(name, json.dumps(arguments, ensure_ascii=False))
        return self._enter(self._in_closer)

    def _give_up(self) -> bool:
        self._text += self._opening
        self._opening = ""
        return self._enter(self._in_text)

    def _begin(self, name: str, arguments: str = "") -> None:
        self._deltas.append(CallDelta(self.calls, f"call_{secrets.token_hex(12)}", name, arguments))
        self.calls += 1
        self._opening = ""

    def _take_nested(self) -> tuple[str, bool]:
        closed = self._nesting.closes(self._held)
        taken = self._take(self._nesting.scanned)
        self._nesting.scanned = 0
        return taken, closed

    def _in_arguments(self) -> bool:
        arguments, closed = self._take_nested()
        if arguments:
            delta = self._deltas.pop() if self._deltas else CallDelta(self.calls - 1)
            self._deltas.append(delta._replace(arguments=delta.arguments + arguments))
        return closed and self._enter(self._in_tail, depth=1)

    def _in_tail(self) -> bool:
        """The rest of the call's own object, whose brace a model may forget."""
        self._held = self._held.lstrip()
        if self._held.startswith("<"):
            return self._enter(self._in_closer)
        return self._take_nested()[1] and self._enter(self._in_closer)

    def _in_closer(self) -> bool:
        self._held = self._held.lstrip("; \t\r\n")
        if (closer := self._form.closer).startswith(self._held):
            return False
        if closer and self._held.startswith(closer):
            self._take(len(closer))
            return True
        return self._enter(self._in_text if closer else self._in_head)
