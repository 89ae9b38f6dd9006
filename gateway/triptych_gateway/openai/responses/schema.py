"""The JSON of a Responses request, and its conversion to the equivalent chat request."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import AliasChoices, BaseModel, Field, model_validator

from triptych_common.errors import TooLarge, Unsupported
from triptych_gateway.openai import spellings
from triptych_gateway.openai.chat import messages as chat
from triptych_gateway.openai.chat import tools as chat_tools
from triptych_gateway.openai.chat.schema import ChatRequest, ReasoningEffort, RenderingFields
from triptych_gateway.openai.choices.formats import FormatFields, JsonSchema, ResponseFormat, StructuredOutputs
from triptych_gateway.openai.fields import FAIL_FAST, Count, Many, Positive
from triptych_gateway.openai.responses.items import MEDIA_ADVICE, InputItems
from triptych_gateway.openai.schema import GenerationRequest
from triptych_gateway.openai.spellings import SpellChecked

_MAX_ECHOED_BYTES = 8 << 20
_RENAMED = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}
_IMPLIED_BY = {
    "reasoning_effort": "reasoning.effort",
    "continue_final_message": "input[{last}].status",
}
_AS_IN_CHAT = (*GenerationRequest.model_fields, *RenderingFields.model_fields, "structured_outputs")
_FORMAT_ADVICE = 'set `text.format` to {"type": "json_schema", "schema": ...}'


class FunctionTool(SpellChecked):
    """A function that the model may call."""

    advice = spellings.TOOL_ADVICE

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_chat(self) -> chat_tools.Tool:
        return chat_tools.Tool(function=chat_tools.Function.model_validate(self, from_attributes=True))


class AllowedFunctions(BaseModel):
    """A tool choice that restricts the model to some of the request's tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[FunctionTool]


class TextFormat(JsonSchema, SpellChecked):
    advice = dict.fromkeys(("json_schema", "value", "grammar", "regex"), _FORMAT_ADVICE)

    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    strict: bool | None = None


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(BaseModel):
    effort: ReasoningEffort | None = None


class ResponsesRequest(RenderingFields, GenerationRequest):
    """A conversation to answer in the Responses format. It must be complete, since nothing is stored."""

    neutral_values = GenerationRequest.neutral_values | {
        "chat_template": ("",),
        **dict.fromkeys(("background", "enable_response_messages", "return_token_ids"), (False,)),
        **dict.fromkeys(("context_management", "previous_input_messages"), ([],)),
        **dict.fromkeys(("prompt", "personality", "prompt_logprobs", "guided_whitespace_pattern"), ()),
    }
    format_advice = _FORMAT_ADVICE
    media_advice = MEDIA_ADVICE
    system_advice = "use `instructions`"
    length_field = "max_output_tokens"

    input: InputItems
    instructions: str | None = None
    max_output_tokens: Positive | None = Field(
        default=None, validation_alias=AliasChoices("max_output_tokens", "max_tokens", "max_completion_tokens")
    )
    text: TextOptions | None = None
    structured_outputs: StructuredOutputs | None = None
    tools: Many[FunctionTool] | None = None
    tool_choice: Annotated[chat_tools.ToolMode | FunctionTool | AllowedFunctions | None, chat_tools.TOOL_CHOICE] = None
    parallel_tool_calls: bool | None = None
    include: Many[str] | None = Field(None, description="Only `message.output_text.logprobs` adds anything.")
    top_logprobs: Count | None = None
    reasoning: Reasoning | None = None
    include_reasoning: bool | None = Field(None, description="`false` leaves the thinking out of the reply.")
    truncation: Literal["auto", "disabled"] | None = Field(None, description="`auto` cuts an input that does not fit.")
    metadata: Annotated[dict[str, str], FAIL_FAST] | None = None

    @model_validator(mode="after")
    def _refuse_state(self) -> Self:
        for name in ("previous_response_id", "conversation"):
            if (self.model_extra or {}).get(name) is not None:
                raise Unsupported(f"This server stores nothing, so it has no `{name}`; send it all in `input`.", name)
        return self

    @model_validator(mode="after")
    def _limit_the_echo(self) -> Self:
        """A reply repeats these fields, and a stream does so three times."""
        for name in ("metadata", "text", "tools", "tool_choice"):
            if (value := getattr(self, name)) and len(pydantic_core.to_json(value)) > _MAX_ECHOED_BYTES:
                raise TooLarge(f"`{name}` is over {_MAX_ECHOED_BYTES >> 20} MiB.", name)
        return self

    def as_chat(self) -> ChatRequest:
        """The chat request that asks for the same answer."""
        form = self.text.format if self.text else None
        return ChatRequest(
            **{name: getattr(self, name) for name in _AS_IN_CHAT} | self._implied_fields(),
            messages=self._messages(),
            max_completion_tokens=self.max_output_tokens,
            response_format=ResponseFormat(type=form.type, schema=form.schema_) if form else None,
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ()),
            top_logprobs=self.top_logprobs,
            tools=[tool.as_chat() for tool in self.tools or ()],
            tool_choice=self._chat_tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def _implied_fields(self) -> dict[str, Any]:
        """The chat fields that this body sets in the Responses API's own ways."""
        fields: dict[str, Any] = {}
        if self.reasoning and self.reasoning.effort:
            fields["reasoning_effort"] = self.reasoning.effort
        opens_as_usual = self.continue_final_message is None and self.add_generation_prompt is None
        if opens_as_usual and self.input and self.input[-1].is_unfinished_answer:
            fields["continue_final_message"] = True
        return fields

    def locate(self, param: str) -> str:
        implied = self._implied_fields()
        if param.startswith("chat_template_kwargs"):
            param = self.model_copy(update=implied).locate_variable(param)
        if param.startswith("response_format"):
            param = FormatFields.model_construct(structured_outputs=self.structured_outputs).locate_format(param)
        if param == "truncate_prompt_tokens" and self.truncate_prompt_tokens is None:
            return "truncation"
        if param in implied:
            return _IMPLIED_BY[param].format(last=len(self.input) - 1)
        match = re.fullmatch(r"messages\[(\d+)\](\.content)?(.*?)(\.url)?", param)
        if not match:
            return _RENAMED.get(param, param)
        message_index, in_content, rest, _ = match.groups()
        indexes = self._items_by_message()[int(message_index)]
        if not indexes:
            return "instructions"
        item_index = next((index for index in indexes if self.input[index].type != "reasoning"), indexes[0])
        return f"input[{item_index}]{self.input[item_index].locate_content(rest) if in_content else rest}"

    def _items_by_message(self) -> list[list[int]]:
        """For each chat message, the indexes of the input items that make it up. `instructions` has none."""
        groups: list[list[int]] = [[]] if self.instructions else []
        for index, item in enumerate(self.input):
            if not (index and item.continues(self.input[index - 1])):
                groups.append([])
            groups[-1].append(index)
        return groups

    def _messages(self) -> list[chat.Message]:
        instructions = chat.Message(role="system", content=[chat.Part(type="text", text=self.instructions)])
        return [
            _merged([self.input[index].as_chat(f"input[{index}]") for index in indexes]) if indexes else instructions
            for indexes in self._items_by_message()
        ]

    def _chat_tool_choice(self) -> chat_tools.ToolMode | chat_tools.Tool | chat_tools.SomeTools | None:
        if isinstance(choice := self.tool_choice, AllowedFunctions):
            allowed = chat_tools.AllowedTools(mode=choice.mode, tools=[tool.as_chat() for tool in choice.tools])
            return chat_tools.SomeTools(type="allowed_tools", allowed_tools=allowed)
        return choice.as_chat() if isinstance(choice, FunctionTool) else choice


def _merged(pieces: list[chat.Message]) -> chat.Message:
    """The thinking, the text and the calls of one message. At most one piece has content."""
    if len(pieces) == 1:
        return pieces[0]
    return chat.Message(
        role="assistant",
        reasoning="\n".join(piece.reasoning for piece in pieces if piece.reasoning),
        content=next((piece.content for piece in pieces if piece.content is not None), None),
        tool_calls=[call for piece in pieces for call in piece.tool_calls or ()] or None,
    )
