"""Renders messages with a model's chat template."""

import contextlib
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from triptych_common.errors import InvalidRequest, StartupError, Unsupported
from triptych_common.media import Modality
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import MediaProcessor
from triptych_llm.inputs import variables
from triptych_llm.inputs.conversation import Conversation, Turn
from triptych_llm.inputs.template_files import default_template, read_template_flag
from triptych_llm.reasoning.formats import ReasoningFormat
from triptych_llm.request import MediaPart
from triptych_llm.structured_output.calls import FORMATS, TAGGED, CallFormat
from triptych_llm.structured_output.calls.base import SAMPLE_ID
from triptych_llm.tokenizer import without_marks

_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
_MAX_CAUSE_CHARS = 400
_REASONING_KEYS = ("reasoning", "reasoning_content")
_ENABLE_THINKING = "enable_thinking"
_WORD = re.compile(r"\w+")


class TemplateSource(NamedTuple):
    """A chat template's Jinja, and where it is from."""

    jinja: str
    is_flag: bool  # Whether it is from --chat-template, and not the model's own.


def find_template(checkpoint: Checkpoint, override: str | None, tokenizers_own: Any) -> TemplateSource | None:
    """--chat-template, else the processor's template, which knows media, else the tokenizer's."""
    if override is not None:
        return TemplateSource(read_template_flag(override), is_flag=True)
    has_jinja_file = (checkpoint.folder / "chat_template.jinja").exists()  # The tokenizer has read that one.
    processors_own = None if has_jinja_file else checkpoint.read_json("chat_template.json")
    jinja = default_template(processors_own) or default_template(tokenizers_own)
    return TemplateSource(jinja, is_flag=False) if jinja else None


class ChatTemplate:
    """A model's Jinja template, with what probing it has shown.

    Content goes to the template as parts. Where it will not place an item, it goes as text with the markers in.
    If it writes only the system message's text, as Qwen3-ASR's does, the user's text joins that.
    Tools go to the template if it writes calls in a format that can be parsed. Otherwise they are put into words.
    Earlier thinking goes to it as a part if it takes that, as Mistral's do, and otherwise under both usual keys.
    """

    def __init__(
        self,
        source: TemplateSource | None,
        apply: Callable[..., Any],
        processor: MediaProcessor | None,
        default_variables: Mapping[str, Any] | None = None,
        reasoning_format: ReasoningFormat | None = None,
    ) -> None:
        """`apply` is a transformers tokenizer's apply_chat_template, which runs Jinja in a sandbox.

        A faulty --chat-template stops the start. With a faulty template of its own, a model still continues text.
        """
        self.jinja = source.jinja if source else ""
        self.edits_text = "replace" in _WORD.findall(self.jinja)
        self.reserved_names = variables.reserved_names(apply)
        self._default_variables = default_variables or {}
        if name := min(self.reserved_names.intersection(self._default_variables), default=None):
            raise StartupError(f"--default-chat-template-kwargs cannot set {name!r}, which the server sets")
        self._apply = apply
        self._processor = processor
        self.reasoning_format = reasoning_format
        text = [{"type": "text", "text": "?"}]
        self._placed = {  # The modalities whose parts it writes a placeholder for.
            modality
            for modality, placeholder in (processor.placeholders.items() if processor else ())
            if placeholder in self._probe(user=[_media(modality), *text])
        }
        self._takes_parts = bool(self._placed)
        may_omit_text = processor is not None and processor.may_omit_text
        self._omits_text = may_omit_text and "QUESTION" not in self._probe(user="QUESTION")
        self._fault = self._find_fault() if source else "This model has no chat template"
        if self._fault and source and source.is_flag:
            raise StartupError(f"--chat-template: {self._fault}")
        self._system_takes_parts = "'text'" not in (self._probe(system=text, user=text) or "'text'")
        self._system_takes_string = "ORDERS" in self._probe(system="ORDERS", user=text)
        self._shows_later_system_parts = "LATER" in self._probe(system=[*text, {**text[0], "text": "LATER"}], user=text)
        self._takes_thinking_parts = (
            reasoning_format is not None
            and reasoning_format.opener + "THOUGHT" in self._probe(user="?", assistant=[_thinking("THOUGHT"), *text])
        )
        self._shows_system = "ORDERS" in self._attempt(Conversation([Turn("system", ["ORDERS"]), Turn("user", ["?"])]))
        self.example = self._attempt(Conversation([Turn("user", ["?"])]))  # Of a prompt.
        self.places_images_first = self._places_images_first()
        own_format = self._own_call_format()
        self._knows_tools = own_format is not None
        stray = Conversation([Turn("user", ["?"]), Turn("tool", ["RESULT"], call_id=SAMPLE_ID)])
        self._shows_stray_results = "RESULT" in self._attempt(stray)
        self.call_format = own_format or TAGGED

    @property
    def markers(self) -> frozenset[str]:
        """The markup of thinking and of calls, for which the model may have tokens."""
        return frozenset((*self.call_format.tags, *(self.reasoning_format.markers if self.reasoning_format else ())))

    def turns_thinking_off(self, own_variables: Mapping[str, Any]) -> bool:
        return {**self._default_variables, **own_variables}.get(_ENABLE_THINKING) is False

    def render(self, conversation: Conversation) -> str:
        """The prompt up to the start of the answer, with one placeholder for each media item."""
        if self._fault:
            raise Unsupported(f"{self._fault}; start it with --chat-template.", "messages")
        try:
            return self._render_with_thinking(conversation)
        except InvalidRequest as error:
            if not conversation.variables:
                raise
            without_variables = dataclasses.replace(conversation, variables={})
            self._render_with_thinking(without_variables)  # Raises if they are not the cause.
            raise InvalidRequest(error.message, variables.PARAM) from None

    def _render_with_thinking(self, conversation: Conversation) -> str:
        """No template leaves thinking open, so a final message that has only that is written here."""
        if not (form := self.reasoning_format) or not (thinking := conversation.open_reasoning):
            return self._render_with_tools(conversation)
        if len(conversation.turns) == 1:
            raise InvalidRequest("Thinking that is continued needs a message before it.", "messages")
        earlier = Conversation(
            conversation.turns[:-1], conversation.tools, {**conversation.variables, _ENABLE_THINKING: True}
        )
        prompt = self._render_with_tools(earlier)
        return prompt + ("" if form.is_opened_by(prompt) else form.opener + form.label) + thinking

    def _render_with_tools(self, conversation: Conversation) -> str:
        if not conversation.has_tools:
            return self._render_with_media(conversation)
        if self._knows_tools and (self._shows_stray_results or not conversation.has_stray_result):
            with contextlib.suppress(InvalidRequest):
                prompt = self._render_with_media(conversation.for_template(self.call_format))
                if _has_words_of(prompt, " ".join(conversation.tool_names())):  # It left out no tool or call.
                    return prompt
        return self._render_with_media(conversation.in_words(self.call_format, self._shows_system))

    def _render_with_media(self, conversation: Conversation) -> str:
        if self._omits_text:
            conversation = conversation.with_text_as_system()
        try:
            return self._render_all(conversation, self._takes_parts)
        except InvalidRequest:
            if self._takes_parts and conversation.media_items:
                with contextlib.suppress(InvalidRequest):
                    return self._render_all(conversation, as_parts=False)
            raise

    def _render_all(self, conversation: Conversation, as_parts: bool) -> str:
        numbers = itertools.count(1)
        has_tools = conversation.has_tools
        turns = [
            # The branches of a template that handle tools tend to take only strings.
            self._message(turn, self._content(turn, as_parts and (turn.has_media or not has_tools), numbers))
            for turn in conversation.turns
        ]
        try:
            prompt = self._render(turns, conversation)
        except _REFUSALS as error:
            cause = without_marks(str(error))[:_MAX_CAUSE_CHARS]
            raise InvalidRequest(f"The chat template refused the messages: {cause}", "messages") from None
        if self._processor is None:
            return prompt
        if self._omits_text:
            _check_text_is_written(conversation, prompt)
        prompt = self._processor.unwrap(prompt)
        found = sum(map(prompt.count, set(self._processor.placeholders.values())))
        if found != (items := conversation.media_items):
            raise InvalidRequest(f"The chat template placed {found} of the {items} media items.", "messages")
        return prompt

    def _message(self, turn: Turn, content: Any) -> dict[str, Any]:
        if not turn.reasoning:
            return turn.fields() | {"content": content}
        if not self._takes_thinking_parts:
            return turn.fields() | {"content": content} | dict.fromkeys(_REASONING_KEYS, turn.reasoning)
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return turn.fields() | {"content": [_thinking(turn.reasoning), *parts]}

    def _content(self, turn: Turn, as_parts: bool, numbers: Iterator[int]) -> Any:
        parts = turn.parts or ("",)
        if as_parts and (turn.role != "system" or self._system_goes_as_parts(turn)):
            return [self._part(part, numbers) for part in parts]
        if (processor := self._processor) is None:
            return "\n".join(part for part in parts if isinstance(part, str))
        return "".join(p if isinstance(p, str) else processor.marker(p.modality, next(numbers)) for p in parts)

    def _system_goes_as_parts(self, turn: Turn) -> bool:
        """Gemma 4's template writes a space after each part, and Gemma 3's writes only the first part."""
        is_better_as_string = (len(turn.parts) < 2 and not turn.has_media) or not self._shows_later_system_parts
        return self._system_takes_parts and not (is_better_as_string and self._system_takes_string)

    def _places_images_first(self) -> bool:
        """Whether it moves a message's images before its videos, as LLaVA-OneVision's does."""
        placeholders = self._processor.placeholders if self._processor else {}
        if not {Modality.IMAGE, Modality.VIDEO} <= placeholders.keys():
            return False
        prompt = self._probe(user=[_media(Modality.VIDEO), _media(Modality.IMAGE), {"type": "text", "text": "?"}])
        return 0 <= prompt.find(placeholders[Modality.IMAGE]) < prompt.find(placeholders[Modality.VIDEO])

    def _part(self, part: str | MediaPart, numbers: Iterator[int]) -> dict[str, str]:
        """An item of a modality that the template does not know goes as its marker."""
        if isinstance(part, str):
            return {"type": "text", "text": part}
        assert self._processor
        marker = self._processor.marker(part.modality, next(numbers))
        return _media(part.modality) if part.modality in self._placed else {"type": "text", "text": marker}

    def _find_fault(self) -> str | None:
        """Why the template would make a wrong prompt of any conversation, if it would."""
        question = [{"type": "text", "text": "QUESTION"}] if self._takes_parts else "QUESTION"
        prompt = self._probe(user=question) or self._probe(system="?", user=question)
        if "QUESTION" not in prompt.upper() and not (self._omits_text and self._takes_parts):
            advice = "" if prompt else " (if it needs variables, set --default-chat-template-kwargs)"
            return f"The chat template does not write the text of a user's message{advice}"
        if "\\n" in prompt and "\n" not in self.jinja.strip():
            return "The chat template writes \\n as two characters, as if it were copied out of a JSON file"
        return None

    def _own_call_format(self) -> CallFormat | None:
        call = {"id": SAMPLE_ID, "type": "function", "function": {"name": "CALLED", "arguments": {"a": 1}}}
        turns = [
            Turn("user", ["?"]),
            Turn("assistant", [], calls=[call]),
            Turn("tool", ["RESULT"], call_id=SAMPLE_ID),
        ]
        tool = {"type": "function", "function": {"name": "OFFERED", "description": "?", "parameters": {}}}
        if "OFFERED" not in (prompt := self._attempt(Conversation(turns, [tool]))) or "RESULT" not in prompt:
            return None
        return next((form for form in FORMATS if form.write("CALLED", '{"a": 1}') in prompt), None)

    def _attempt(self, conversation: Conversation) -> str:
        try:
            return self._render_with_media(conversation) if self.jinja else ""
        except InvalidRequest:
            return ""

    def _probe(self, **contents: Any) -> str:
        try:
            turns = [{"role": role, "content": content} for role, content in contents.items()]
            prompt = self._render(turns, Conversation(())) if self.jinja else ""
            return self._processor.unwrap(prompt) if self._processor else prompt
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template is not valid Jinja: line {error.lineno}: {error}") from None
        except _REFUSALS:
            return ""

    def _render(self, messages: Sequence[Any], conversation: Conversation) -> str:
        """`messages` stand for the conversation's turns."""
        prompt = self._apply(
            messages,
            tools=conversation.tools or None,
            chat_template=self.jinja,
            tokenize=False,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **{**self._default_variables, **conversation.variables},
        )
        return str(prompt)


def _check_text_is_written(conversation: Conversation, prompt: str) -> None:
    texts = [part for turn in conversation.turns for part in turn.parts if isinstance(part, str)]
    if not _has_words_of(prompt, " ".join(texts)):
        raise InvalidRequest(
            "This model's chat template would leave out earlier answers. Send each recording in a chat of its own.",
            "messages",
        )


def _has_words_of(prompt: str, text: str) -> bool:
    """Whether the prompt has each word at least as often as the text has. It reads no further than it must."""
    missing = Counter(_WORD.findall(text))
    for match in _WORD.finditer(prompt):
        if not missing:
            break
        if (count := missing.pop(match[0], 0)) > 1:
            missing[match[0]] = count - 1
    return not missing


def _thinking(text: str) -> dict[str, str]:
    return {"type": "thinking", "thinking": text}


def _media(modality: str) -> dict[str, str]:
    """A media part. Some templates look at its type, and some for its key."""
    return {"type": str(modality), str(modality): ""}
