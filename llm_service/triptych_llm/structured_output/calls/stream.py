"""An answer that is being read, and the calls that were found in it."""

from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple, TypeVar

from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.json_text import as_json

Result = TypeVar("Result")
Reading = Generator[None, None, Result]  # It pauses whenever it needs a character that has not come yet.


class CallDelta(NamedTuple):
    """The next piece of a tool call."""

    index: int  # type: ignore[assignment]
    id: str = ""  # This and the name are only in a call's first piece.
    name: str = ""
    arguments: str = ""


class CallStream:
    """Gives a format one character at a time, so that what it reads cannot depend on how the answer was cut."""

    def __init__(self, tools: Mapping[str, ParameterTypes], new_id: Callable[[], str]) -> None:
        self.tools = tools  # Those that may be called, by name.
        self.position = 0  # Set it back to read again.
        self.num_begun = 0
        self.num_ended = 0
        self._new_id = new_id
        self._chars: list[str] = []
        self._has_ended = False
        self._pieces: list[tuple[CallDelta, list[str]]] = []  # Each with the parts of its arguments.

    def feed(self, text: str, is_last: bool) -> None:
        self._chars.extend(text)
        self._has_ended = is_last

    def since(self, start: int) -> str:
        return "".join(self._chars[start : self.position])

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the answer's end."""
        while self.position == len(self._chars):
            if self._has_ended:
                return ""
            yield
        return self._chars[self.position]

    def next(self) -> Reading[str]:
        char = yield from self.peek()
        self.position += len(char)
        return char

    def take_start_of(self, text: str) -> Reading[str]:
        """Reads as much of the text as comes next, and returns that."""
        for length, wanted in enumerate(text):
            if (yield from self.peek()) != wanted:
                return text[:length]
            self.position += 1
        return text

    def take(self, text: str) -> Reading[bool]:
        """Reads the text if all of it comes next."""
        start = self.position
        if (yield from self.take_start_of(text)) == text:
            return True
        self.position = start
        return False

    def take_while(self, fits: Callable[[str], bool]) -> Reading[str]:
        start = self.position
        while (char := (yield from self.peek())) and fits(char):
            self.position += 1
        return self.since(start)

    def expect(self, text: str) -> Reading[bool]:
        """Reads white space, and then the text if it comes next."""
        yield from self.take_while(str.isspace)
        return (yield from self.take(text))

    def tool_name(self) -> Reading[str]:
        """Reads a name, and returns it if it is a tool's."""
        yield from self.take_while(str.isspace)
        name = yield from self.take_while(lambda char: char.isalnum() or char in "_.:/-")
        return name if name in self.tools else ""

    def begin_call(self, name: str) -> None:
        self._pieces.append((CallDelta(self.num_begun, self._new_id(), name), []))
        self.num_begun += 1

    def add_arguments(self, text: str) -> None:
        """More of the latest call's JSON."""
        if not self._pieces:
            self._pieces.append((CallDelta(self.num_begun - 1), []))
        self._pieces[-1][1].append(text)

    def add_to_string(self, text: str) -> None:
        """More of a string that is open in the latest call's JSON."""
        self.add_arguments(as_json(text)[1:-1])

    def end_call(self) -> None:
        """Its arguments are whole."""
        self.num_ended += 1

    def take_deltas(self) -> list[CallDelta]:
        deltas = [delta._replace(arguments="".join(parts)) for delta, parts in self._pieces]
        self._pieces.clear()
        return deltas
