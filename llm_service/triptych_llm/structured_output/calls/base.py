"""What every format of calls has."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass

from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.calls.stream import CallStream, Reading
from triptych_llm.structured_output.lark import ON_ONE_LINE, Tags, json_rule
from triptych_llm.structured_output.schema.node import Json

SAMPLE_ID = "123456789"  # Every template takes it.


@dataclass(frozen=True, kw_only=True)
class CallFormat(ABC):
    """One markup for calls. Whatever it is, the caller gets the arguments as JSON."""

    parser_names: tuple[str, ...]  # vLLM's, for --tool-call-parser.
    opener: str = ""  # Without one, calls come only at the answer's start.
    closer: str = ""
    separator: str = ""  # Between calls.
    inner_tags: tuple[str, ...] = ()  # The rest of the markup that a model may have tokens for.
    lead: str = ""  # A control token that may come before the calls, and says nothing.
    one_per_turn: bool = False  # Whether its templates take only one call in a turn, and no text beside it.
    needs_types: bool = False  # Whether only the tool's schema tells 1 from "1".

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer, *self.inner_tags)))

    @property
    def example(self) -> str:
        """For a model that is told of its tools in words."""
        return self.write("<the function's name>", "<a JSON object>")

    @abstractmethod
    def write(self, name: str, arguments: str, call_id: str = SAMPLE_ID) -> str:
        """A call as the template writes it. `arguments` is JSON text, and stays as it is if it is no object."""

    @abstractmethod
    def read(self, stream: CallStream) -> Reading[bool]:
        """Reads what follows an opener, and says whether it began a call. What it leaves unread becomes text."""

    @abstractmethod
    def call_rule(self, name: str, arguments: str, tags: Tags) -> str:
        """The body of a rule for one call, without its opener. `arguments` is the rule of its arguments."""

    def calls_rule(self, call: str, tags: Tags, single_call: bool) -> str:
        """The body of a rule for all that follows the first opener. `call` is the rule of any one call."""
        return call if single_call else f"{call} ({tags(self.separator)} {tags(self.opener)} {call})*"

    def arguments_rule(self, schema: Json, types: ParameterTypes, tags: Tags) -> str:
        """The body of a rule for the arguments that a schema allows. It is one that llguidance takes as JSON.

        It raises a SchemaError if the markup cannot say what the schema asks for.
        """
        return json_rule(schema, ON_ONE_LINE)

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def template_id(self, call_id: str) -> str:
        """The id of an earlier call, as the template takes it."""
        return call_id
