"""Mistral's calls: a JSON list in its older models, and `name[ARGS]{…}` in the newer."""

import hashlib
import re
import secrets
import string
from dataclasses import dataclass

from triptych_llm.structured_output.calls.base import SAMPLE_ID, CallFormat
from triptych_llm.structured_output.calls.json_objects import read_arguments, read_call_object
from triptych_llm.structured_output.calls.stream import CallStream, Reading
from triptych_llm.structured_output.lark import Tags

_ARGS = "[ARGS]"
_CALL_ID = "[CALL_ID]"
_ID_CHARS = 9
_ID = f"[a-zA-Z0-9]{{{_ID_CHARS}}}"


@dataclass(frozen=True, kw_only=True)
class _MistralCalls(CallFormat):
    """Reads either form. The templates refuse an id that is not nine letters and digits."""

    parser_names: tuple[str, ...] = ("mistral",)
    opener: str = "[TOOL_CALLS]"
    inner_tags: tuple[str, ...] = (_ARGS, _CALL_ID)

    def read(self, stream: CallStream) -> Reading[bool]:
        is_list = yield from stream.expect("[")
        return (yield from _read_list(stream) if is_list else _read_named(stream))

    def new_id(self) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_CHARS))

    def template_id(self, call_id: str) -> str:
        return call_id if re.fullmatch(_ID, call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:_ID_CHARS]


@dataclass(frozen=True, kw_only=True)
class ListCalls(_MistralCalls):
    """One opener, and a list with an object for each call."""

    gap: str = ""

    def write(self, name: str, arguments: str, call_id: str = SAMPLE_ID) -> str:
        return f'{self.opener}{self.gap}[{self._head(name)}{arguments}, "id": "{call_id}"}}]'

    def call_rule(self, name: str, arguments: str, tags: Tags) -> str:
        return f'{tags(self._head(name))} {arguments} /(, "id": "{_ID}")?\\}}/'

    def calls_rule(self, call: str, tags: Tags, single_call: bool) -> str:
        more = "" if single_call else f'(", " {call})*'
        return f'/ ?\\[/ {call} {more} "]"'

    def _head(self, name: str) -> str:
        return f'{{"name": "{name}", "arguments": '


@dataclass(frozen=True, kw_only=True)
class NamedCalls(_MistralCalls):
    """An opener for each call, and its name before its arguments."""

    has_id: bool = False

    def write(self, name: str, arguments: str, call_id: str = SAMPLE_ID) -> str:
        return f"{self.opener}{name}{_CALL_ID + call_id if self.has_id else ''}{_ARGS}{arguments}"

    def call_rule(self, name: str, arguments: str, tags: Tags) -> str:
        call_id = f"({tags(_CALL_ID)} /{_ID}/)?" if self.has_id else ""
        return f"{tags(name)} {call_id} {tags(_ARGS)} {arguments}"


MISTRAL_LIST = ListCalls()
MISTRAL_SPACED_LIST = ListCalls(gap=" ")
MISTRAL_NAMED = NamedCalls()
MISTRAL_NAMED_WITH_ID = NamedCalls(has_id=True)


def _read_list(stream: CallStream) -> Reading[bool]:
    if not (yield from read_call_object(stream)):
        return False
    while (yield from stream.expect(",")):
        start = stream.position
        if not (yield from read_call_object(stream)):
            stream.position = start
            return True
    yield from stream.take("]")
    return True


def _read_named(stream: CallStream) -> Reading[bool]:
    """The id that a model makes up is dropped, since it need not be unique."""
    if not (name := (yield from stream.tool_name())):
        return False
    if (yield from stream.expect(_CALL_ID)):
        yield from stream.take_while(str.isalnum)
    yield from stream.expect(_ARGS)
    if not (yield from stream.expect("{")):
        return False
    yield from read_arguments(stream, name)
    return True
