"""Splits an answer, as it comes, into text and calls."""

import json
import re
import secrets
from collections import deque
from collections.abc import Collection, Generator
from typing import NamedTuple, TypeVar

from triptych_llm.structured_output.call_format import CallFormat
from triptych_llm.structured_output.json_text import read_object

Result = TypeVar("Result")
_Reading = Generator[None, None, Result]  # It pauses whenever it needs a character that has not come yet.

_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_FIRST_KEYS = ('{"name"', '{"type"', '{"arguments"', '{"parameters"')
_BETWEEN_CALLS = "; \t\r\n"


class CallDelta(NamedTuple):
    """The next piece of a tool call."""

    index: int  # type: ignore[assignment]
    id: str = ""  # This and the name are only in a call's first piece.
    name: str = ""
    arguments: str = ""


class _Nesting:
    """Follows the braces and strings of JSON."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.in_string = False
        self._escaped = False

    def add(self, char: str) -> None:
        if self.in_string:
            self.in_string = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        elif char == '"':
            self.in_string = True
        elif char in "{}":
            self.depth += 1 if char == "{" else -1


class CallParser:
    """Finds the tool calls in one answer.

    Text is held back while it could start a call. What turns out not to be a call to a known tool stays text. It reads
    one character at a time, so the result cannot depend on how the answer was cut, and it takes linear time.
    """

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self.calls = 0
        self._form = form
        self._names = names
        self._unread: deque[str] = deque()
        self._has_ended = False
        self._in_arguments = False
        self._text: list[str] = []
        self._pieces: list[tuple[CallDelta, list[str]]] = []  # Each with the characters of its arguments.
        self._reading = self._tagged_answer() if form.opener else self._bare_answer()

    @property
    def has_whole_calls(self) -> bool:
        return self.calls > 0 and not self._in_arguments

    def add(self, text: str, last: bool) -> tuple[str, list[CallDelta]]:
        self._unread.extend(text)
        self._has_ended = last
        next(self._reading, None)
        result = "".join(self._text), [delta._replace(arguments="".join(chars)) for delta, chars in self._pieces]
        self._text.clear()
        self._pieces.clear()
        return result

    def _next(self) -> _Reading[str]:
        """The next character, or nothing at the answer's end."""
        while not self._unread and not self._has_ended:
            yield
        return self._unread.popleft() if self._unread else ""

    def _put_back(self, text: str) -> None:
        self._unread.extendleft(reversed(text))

    def _skip(self, tag: str) -> _Reading[str]:
        """Reads as much of the tag as comes next, and returns that."""
        for length, wanted in enumerate(tag):
            if (char := (yield from self._next())) != wanted:
                self._put_back(char)
                return tag[:length]
        return tag

    def _bare_answer(self) -> _Reading[None]:
        """Calls come only at the start."""
        while (yield from self._call()):
            yield from self._between_calls()
        while char := (yield from self._next()):
            self._text.append(char)

    def _tagged_answer(self) -> _Reading[None]:
        opener = self._form.opener
        space: list[str] = []  # It is dropped if a call follows.
        while text := (yield from self._skip(opener)) or (yield from self._next()):
            if text.isspace():
                space.append(text)
                continue
            if text == opener and (yield from self._call()):
                yield from self._between_calls()
            else:
                self._text += [*space, text]
            space.clear()
        if not self.calls:
            self._text += space

    def _between_calls(self) -> _Reading[None]:
        """Skips separators and closers, and a closer that the answer's end cuts short."""
        while char := (yield from self._next()):
            if char not in _BETWEEN_CALLS:
                self._put_back(char)
                skipped = yield from self._skip(self._form.closer)
                if not skipped or (skipped != self._form.closer and self._unread):
                    self._put_back(skipped)
                    return

    def _call(self) -> _Reading[bool]:
        """Reads a call's object. If none comes next, it leaves everything unread."""
        held: list[str] = []
        nesting = _Nesting(depth=0)
        has_key = yield from self._first_key(held, nesting)
        if has_key and (yield from self._json(held, nesting, stop_depth=2)):
            head = _HEAD.fullmatch("".join(held))
            if head and head[1] in self._names:
                yield from self._streamed_call(head[1])
                return True
            is_whole = not head and (not nesting.depth or (yield from self._json(held, nesting)))
            if is_whole and (call := _whole_call("".join(held))) and call[0] in self._names:
                self._begin(*call)
                return True
        self._put_back("".join(held))
        return False

    def _first_key(self, held: list[str], nesting: _Nesting) -> _Reading[bool]:
        """Whether an object starts here with a key that a call has."""
        start = ""
        while start not in _FIRST_KEYS:
            char = yield from self._next()
            held.append(char)
            start += char.strip()
            if not char or not any(key.startswith(start) for key in _FIRST_KEYS):
                return False
            nesting.add(char)
        return True

    def _json(self, held: list[str], nesting: _Nesting, stop_depth: int = 0) -> _Reading[bool]:
        """Reads to the object's end, or to `stop_depth`. False if it meets what cannot be JSON, which stays unread.

        Two attempts that overlap disagree on what is within strings, so one of them ends at the next tag.
        """
        while nesting.depth not in (0, stop_depth):
            char = yield from self._next()
            if not char or (char in "<\\" and not nesting.in_string):
                self._put_back(char)
                return False
            held.append(char)
            nesting.add(char)
        return True

    def _streamed_call(self, name: str) -> _Reading[None]:
        """From within the arguments' brace to the end of the call's own object, whose brace a model may forget."""
        self._begin(name, "{")
        self._in_arguments = True
        nesting = _Nesting(depth=1)
        while nesting.depth:
            if not (char := (yield from self._next())):
                return
            if not self._pieces:
                self._pieces.append((CallDelta(self.calls - 1), []))
            self._pieces[-1][1].append(char)
            nesting.add(char)
        self._in_arguments = False
        yield from self._json([], _Nesting(depth=1))

    def _begin(self, name: str, arguments: str) -> None:
        self._pieces.append((CallDelta(self.calls, f"call_{secrets.token_hex(12)}", name), [arguments]))
        self.calls += 1


def _whole_call(text: str) -> tuple[str, str] | None:
    """The name and arguments of a call whose keys are in another order, or whose arguments are no object."""
    call = read_object(text) or {}
    arguments = call.get("arguments", call.get("parameters", {} if call.keys() <= {"name", "type"} else False))
    if arguments in (None, "", []):  # Ways in which models say that there are none.
        arguments = {}
    elif isinstance(arguments, str):
        arguments = read_object(arguments)
    if not isinstance(name := call.get("name"), str) or not isinstance(arguments, dict):
        return None
    try:
        return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except ValueError:  # A number such as 1e999 was read as infinity.
        return None
