"""A request's messages and tools as a chat template gets them. All of the user's text in here is escaped."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from triptych_llm.request import MediaPart, Message, Request, Tool, ToolCall, require
from triptych_llm.structured_output.calls import CallFormat
from triptych_llm.structured_output.json_text import as_json, read_object, read_parameters
from triptych_llm.tokenizer import Tokenizer

Json = dict[str, Any]
Parts = Sequence[str | MediaPart]

_TOOLS = """# Tools

These functions are available, each described in JSON:
<tools>
{tools}
</tools>

To call one, reply in this form. Its result will come between <tool_response> tags.
{example}"""


@dataclass(frozen=True)
class Turn:
    """One message, as a template will see it."""

    role: str
    parts: Parts
    name: str = ""
    calls: Sequence[Json] = ()
    call_id: str = ""
    reasoning: str = ""

    @property
    def has_media(self) -> bool:
        return any(isinstance(part, MediaPart) for part in self.parts)

    def escaped(self, escape: Callable[[str], str]) -> "Turn":
        parts, name, calls, call_id = escaped([list(self.parts), self.name, list(self.calls), self.call_id], escape)
        return Turn(self.role, parts, name, calls, call_id, escape(self.reasoning))

    def fields(self) -> Json:
        """Its fields but the content. Empty ones are left out, since templates ask whether a key is there."""
        fields = {"role": self.role, "name": self.name, "tool_calls": self.calls, "tool_call_id": self.call_id}
        return {key: value for key, value in fields.items() if value}

    def with_call_ids(self, renamed: Callable[[str], str]) -> "Turn":
        calls = [call | {"id": renamed(call["id"])} for call in self.calls]
        call_id = renamed(self.call_id) if self.role == "tool" else self.call_id
        return dataclasses.replace(self, calls=calls, call_id=call_id)


@dataclass(frozen=True)
class Conversation:
    """Turns, tools and the template's variables, which can be rewritten for a template that would mishandle them."""

    turns: Sequence[Turn]
    tools: Sequence[Json] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @classmethod
    def of(cls, request: Request, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> "Conversation":
        options = request.prompt_options
        if options.continue_final_message:
            last = request.messages[-1]
            ends_in_text = not last.calls and (not last.parts or isinstance(last.parts[-1], str))
            require(ends_in_text, "continue_final_message", "false when the last message ends in media or a tool call")
        turns = [_turn(message, tokenizer) for message in request.messages]
        tools = [escaped(_description(tool), tokenizer.escape_data) for tool in request.tools.offered]
        return cls(turns, tools, variables, options.add_generation_prompt, options.continue_final_message)

    @property
    def media_items(self) -> int:
        return sum(isinstance(part, MediaPart) for turn in self.turns for part in turn.parts)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or any(turn.calls or turn.role == "tool" for turn in self.turns)

    @property
    def has_stray_result(self) -> bool:
        """Whether a tool's result follows neither a call nor another result."""
        pairs = itertools.pairwise([Turn("", ()), *self.turns])
        return any(turn.role == "tool" and before.role != "tool" and not before.calls for before, turn in pairs)

    @property
    def open_reasoning(self) -> str:
        """The thinking that the output is to continue: that of a final message which has nothing else."""
        last = self.turns[-1]
        return last.reasoning if self.continue_final_message and not any(last.parts) else ""

    def tool_names(self) -> Iterator[str]:
        """The name of each tool and of each call."""
        return (each["function"]["name"] for each in itertools.chain(self.tools, *(turn.calls for turn in self.turns)))

    def escaped(self, escape: Callable[[str], str]) -> "Conversation":
        """The same with all of the user's text escaped once more."""
        turns = [turn.escaped(escape) for turn in self.turns]
        variables = {name: escaped(value, escape) for name, value in self.variables.items()}
        return dataclasses.replace(self, turns=turns, tools=escaped(list(self.tools), escape), variables=variables)

    def for_template(self, form: CallFormat) -> "Conversation":
        """The same as the templates of this format take it."""
        turns = []
        for turn in (each.with_call_ids(form.template_id) for each in self.turns):
            if not form.one_per_turn:
                turns.append(turn)
                continue
            if any(turn.parts) or not turn.calls:
                turns.append(dataclasses.replace(turn, calls=()))
            turns += (Turn(turn.role, (), calls=[call]) for call in turn.calls)
        return dataclasses.replace(self, turns=turns)

    def with_text_as_system(self) -> "Conversation":
        """The same with the text of system and user messages as one system message, a line for each part."""
        lines: list[str] = []
        turns = []
        for turn in self.turns:
            if turn.role not in ("system", "user"):
                turns.append(turn)
                continue
            lines += (part for part in turn.parts if isinstance(part, str) and part)
            if turn.role == "user" or turn.has_media:
                turns.append(Turn("user", [part for part in turn.parts if isinstance(part, MediaPart)]))
        system = [Turn("system", ["\n".join(lines)])] if lines else []
        return dataclasses.replace(self, turns=system + turns)

    def in_words(self, form: CallFormat, has_system: bool) -> "Conversation":
        """The same with the tools, calls and results as the text of ordinary turns."""
        turns: list[Turn] = []
        for are_results, run in itertools.groupby(self.turns, lambda turn: turn.role == "tool"):
            if are_results:
                results = [_joined("\n", ["<tool_response>"], turn.parts, ["</tool_response>"]) for turn in run]
                turns.append(Turn("user", _joined("\n", *results)))
            else:
                turns += (_with_calls_in_words(turn, form) for turn in run)
        if self.tools:
            text = [_TOOLS.format(tools="\n".join(map(as_json, self.tools)), example=form.example)]
            role = "system" if has_system else "user"
            first = turns.pop(0) if turns[0].role == role else Turn(role, ())
            parts = _joined("\n\n", first.parts, text) if has_system else _joined("\n\n", text, first.parts)
            turns.insert(0, dataclasses.replace(first, parts=parts))
        return dataclasses.replace(self, turns=turns, tools=())


def _turn(message: Message, tokenizer: Tokenizer) -> Turn:
    escape = {"tool": tokenizer.escape_data, "assistant": tokenizer.escape_answer}.get(message.role, tokenizer.escape)
    parts = [escape(part) if isinstance(part, str) else part for part in message.parts]
    calls = [escaped(_call(call), tokenizer.escape_data) for call in message.calls]
    reasoning = tokenizer.escape(message.reasoning)
    return Turn(message.role, parts, escape(message.name), calls, escape(message.call_id), reasoning)


def _description(tool: Tool) -> Json:
    described = {"description": tool.description} if tool.description else {}
    return {"type": "function", "function": {"name": tool.name, **described, "parameters": read_parameters(tool)}}


def _call(call: ToolCall) -> Json:
    """A call in OpenAI's form. Arguments that are no JSON object, as when an answer was cut off, stay a string."""
    parsed = read_object(call.arguments or "{}")
    arguments = call.arguments if parsed is None else parsed
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def escaped(value: Any, escape: Callable[[str], str]) -> Any:
    """A JSON value with each string in it escaped, keys too."""
    if isinstance(value, dict):
        return {escape(key): escaped(each, escape) for key, each in value.items()}
    if isinstance(value, list):
        return [escaped(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value


def _with_calls_in_words(turn: Turn, form: CallFormat) -> Turn:
    functions = (call["function"] for call in turn.calls)
    calls = form.separator.join(form.write(each["name"], as_json(each["arguments"])) for each in functions)
    return Turn(turn.role, _joined("\n", turn.parts, [calls]), turn.name, reasoning=turn.reasoning)


def _joined(separator: str, *groups: Parts) -> Parts:
    """Joins groups of parts. Texts that meet become one, since templates differ in what they put between parts."""
    result: list[list[str] | MediaPart] = []  # A text is kept as its pieces, so that it is copied only once.
    for group in filter(any, groups):
        if result:
            if not isinstance(text := result[-1], list):
                result.append(text := [])
            text.append(separator)
            if isinstance(group[0], str):
                text.append(group[0])
                group = group[1:]
        result += ([part] if isinstance(part, str) else part for part in group)
    return ["".join(part) if isinstance(part, list) else part for part in result]
