"""What goes to the trial's process, and what comes back."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from triptych_common.errors import InvalidRequest
from triptych_llm.structured_output.calls import TAGGED, CallFormat
from triptych_llm.structured_output.lark import Tags

WHITESPACE_PARAM = "response_format.whitespace_pattern"

_NAMES = {"regex": "pattern", "one_of": "list of choices", "grammar": "grammar", "structural_tag": "structural tag"}


class JsonOptions(NamedTuple):
    """How a response format's JSON is written."""

    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False


class Constraint(NamedTuple):
    """A response format or a tool's parameters, as the caller wrote them."""

    kind: Literal["json_schema", "regex", "one_of", "grammar", "structural_tag", "arguments"]
    texts: tuple[str, ...]
    param: str
    json_options: JsonOptions = JsonOptions()
    call_format: CallFormat = TAGGED  # This and the tags say how arguments are written.
    tags: Tags = Tags()

    @property
    def characters(self) -> int:
        return len(self.texts) + sum(map(len, self.texts)) + len(self.json_options.whitespace_pattern or "")

    def too_complex(self) -> InvalidRequest:
        return InvalidRequest(f"The {_NAMES.get(self.kind, 'schema')} is too complex to compile.", self.param)


class Suspect(NamedTuple):
    """A part of a constraint that could prove too costly once an answer reaches it."""

    description: str  # In the caller's terms.
    keys: tuple[str, ...]  # An answer that has reached it holds these names.
    param: str


class Rule(NamedTuple):
    """A constraint as the body of a rule in llguidance's Lark syntax. It is known to compile."""

    body: str
    suspects: tuple[Suspect, ...] = ()  # The largest first.
    tokens: tuple[str, ...] = ()  # Those of the model that it names, such as `<think>` without quotes in Lark.
    tags: tuple[str, ...] = ()  # Text in it, such as `"<think>"`, that a model may have a token for.


def likeliest(suspects: Sequence[Suspect], answer: str) -> Suspect | None:
    """The suspect that the answer has reached last."""
    places = [[answer.rfind(f'"{key}"') for key in suspect.keys] for suspect in suspects]
    reached = [(max(own, default=0), -index) for index, own in enumerate(places) if -1 not in own]
    return suspects[-max(reached)[1]] if reached else None
