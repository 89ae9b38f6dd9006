"""The JSON of a chat request."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from triptych_common.errors import InvalidRequest
from triptych_gateway.openai.chat.messages import MEDIA_ADVICE, Messages
from triptych_gateway.openai.chat.prediction import Prediction
from triptych_gateway.openai.chat.tools import FUNCTION_CHOICE, TOOL_CHOICE, Function, SomeTools, Tool, ToolMode
from triptych_gateway.openai.choices.schema import ChoicesRequest
from triptych_gateway.openai.fields import Count, Many, Positive

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class RenderingFields(BaseModel):
    """The fields of a chat or Responses request that say how its conversation becomes a prompt."""

    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Variables for the chat template.")
    documents: Many[dict[str, Any]] | None = Field(None, description="For chat templates that cite documents.")
    reasoning_effort: ReasoningEffort | None = Field(None, description="For chat templates of models that think.")
    mm_processor_kwargs: dict[str, Any] | None = Field(None, description="Such as `max_pixels`, for this request.")
    media_io_kwargs: dict[str, Any] | None = Field(None, description="By modality, such as a video's `num_frames`.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = Field(None, description="The answer continues the last message's text.")

    def template_variables(self) -> dict[str, Any]:
        """`chat_template_kwargs`, and over them the body's own fields that templates read."""
        variables = dict(self.chat_template_kwargs or {})
        if self.documents:
            variables["documents"] = self.documents
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")  # Most templates read only this.
        return variables

    def locate_variable(self, param: str) -> str:
        """Maps a path in `template_variables` to the body."""
        own = [name for name in ("documents", "reasoning_effort") if getattr(self, name)]
        named = [name for name in own if param.startswith(f"chat_template_kwargs.{name}")]
        return next(iter(named or (() if self.chat_template_kwargs else own)), param)


class ChatRequest(RenderingFields, ChoicesRequest):
    """A conversation to answer, with the tools that the model may call."""

    neutral_values = ChoicesRequest.neutral_values | {
        "best_of": (1,),
        "chat_template": ("",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        **dict.fromkeys(("audio", "web_search_options"), ()),
    }
    media_advice = MEDIA_ADVICE
    system_advice = "send it as a first message with the role `system`"

    messages: Messages
    max_completion_tokens: Positive | None = None
    include_reasoning: bool | None = Field(None, description="`false` leaves the thinking out of the reply.")
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    prediction: Prediction | None = None
    tools: Many[Tool] | None = None
    tool_choice: Annotated[ToolMode | Tool | SomeTools | None, TOOL_CHOICE] = None
    parallel_tool_calls: bool | None = None
    functions: Many[Function] | None = Field(default=None, description="The older form of `tools`.")
    function_call: Annotated[Literal["none", "auto"] | Function | None, FUNCTION_CHOICE] = Field(
        default=None, description="The older form of `tool_choice`."
    )

    @model_validator(mode="after")
    def _need_one_form_of_tools(self) -> Self:
        if self.functions and self.tools:
            raise InvalidRequest("Give only one of `tools` and the older `functions`.", "functions")
        if self.functions and self.function_call and self.tool_choice not in (None, "auto", self.function_call):
            raise InvalidRequest("Give only one of `tool_choice` and the older `function_call`.", "function_call")
        if isinstance(self.function_call, Function) and not self.functions:
            message = "`function_call` names one of `functions`. For one of `tools`, use `tool_choice`."
            raise InvalidRequest(message, "function_call")
        return self

    @model_validator(mode="after")
    def _score_an_echo(self) -> Self:
        """`echo` extends `logprobs` to the prompt."""
        if self.echo and self.logprobs and self.prompt_logprobs is None:
            self.prompt_logprobs = self.top_logprobs or 0
        return self

    def echoed_text(self) -> str:
        """The text that `echo` puts before the answer: the last message's, if the answer is by the same author."""
        if not (self.echo and self.messages):
            return ""
        last = self.messages[-1]
        if last.role == "assistant" or self.continue_final_message or self.add_generation_prompt is False:
            return "\n".join(part.text for part in last.content or () if part.text)
        return ""

    def locate(self, param: str) -> str:
        if in_message := re.fullmatch(r"messages\[(\d+)\]\.(.*)", param):
            return f"messages[{in_message[1]}].{self.messages[int(in_message[1])].locate(in_message[2])}"
        if param.startswith("chat_template_kwargs"):
            return self.locate_variable(param)
        if self.functions and param.startswith("tools"):
            return param.replace("tools", "functions", 1)
        if self.functions and self.function_call and param == "tool_choice":
            return "function_call"
        if self.max_completion_tokens and param == "max_tokens":
            return "max_completion_tokens"
        return re.sub(r"^(tools\[\d+\])\.", r"\1.function.", super().locate(param))
