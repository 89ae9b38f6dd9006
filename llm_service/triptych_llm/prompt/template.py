"""Renders messages with a model's chat template."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from triptych_common.checkpoint import Checkpoint
from triptych_common.errors import InvalidRequest, StartupError, Unsupported
from triptych_common.families import MediaRules
from triptych_llm.request import MediaPart, Message

Escape = Callable[[str], str]

_REFUSALS = (jinja2.TemplateError, TypeError)


def find_template(checkpoint: Checkpoint, override: str | None, tokenizers_own: Any) -> str | None:
    """--chat-template, else the processor's template, which knows media, else the tokenizer's."""
    if override is None:
        own = tokenizers_own.get("default") if isinstance(tokenizers_own, dict) else tokenizers_own
        stored = (
            None if (checkpoint.folder / "chat_template.jinja").exists() else checkpoint.read_json("chat_template.json")
        )
        return (stored or {}).get("chat_template") or own or None
    if "{{" in override or "{%" in override:
        return override
    try:
        return Path(override).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --chat-template: {error}") from None


class ChatTemplate:
    """Content goes to the template as parts. Where it will not place an item, it goes as text with the markers in."""

    def __init__(self, source: str | None, apply: Callable[..., Any], rules: MediaRules | None) -> None:
        """`apply` is a transformers tokenizer's apply_chat_template, which runs Jinja in a sandbox."""
        self._source, self._apply, self._rules = source, apply, rules
        text = [{"type": "text", "text": "?"}]
        self._probe(user="?")
        self._takes_parts = rules is not None and any(
            placeholder in self._probe(user=[_media(modality), *text])
            for modality, placeholder in rules.placeholders.items()
        )
        self._system_takes_parts = "'text'" not in (self._probe(system=text, user=text) or "'text'")

    def render(self, messages: Sequence[Message], escape: Escape) -> str:
        """The prompt up to the start of the answer, with one placeholder for each media item."""
        if self._source is None:
            raise Unsupported("This model has no chat template; start it with --chat-template.", "messages")
        try:
            return self._render_all(messages, escape, self._takes_parts)
        except InvalidRequest:
            if self._takes_parts and _items(messages):
                with contextlib.suppress(InvalidRequest):
                    return self._render_all(messages, escape, as_parts=False)
            raise

    def _render_all(self, messages: Sequence[Message], escape: Escape, as_parts: bool) -> str:
        numbers = itertools.count(1)
        turns = [
            {"role": message.role, "content": self._content(message, escape, as_parts, numbers)}
            | ({"name": escape(message.name)} if message.name else {})
            for message in messages
        ]
        try:
            prompt = self._render(turns)
        except _REFUSALS as error:
            raise InvalidRequest(f"The chat template refused the messages: {error}", "messages") from None
        if self._rules is None:
            return prompt
        if (found := sum(map(prompt.count, self._rules.placeholders.values()))) != (items := _items(messages)):
            raise InvalidRequest(f"The chat template placed {found} of the {items} media items.", "messages")
        return self._rules.unwrap(prompt)

    def _content(self, message: Message, escape: Escape, as_parts: bool, numbers: Iterator[int]) -> Any:
        parts = message.parts or ("",)
        if as_parts and (message.role != "system" or self._system_takes_parts):
            return [{"type": "text", "text": escape(p)} if isinstance(p, str) else _media(p.modality) for p in parts]
        if (rules := self._rules) is None:
            return "\n".join(escape(part) for part in parts if isinstance(part, str))
        return "".join(escape(p) if isinstance(p, str) else rules.marker(p.modality, next(numbers)) for p in parts)

    def _probe(self, **contents: Any) -> str:
        try:
            turns = [{"role": role, "content": content} for role, content in contents.items()]
            return self._render(turns) if self._source else ""
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template is not valid Jinja: line {error.lineno}: {error}") from None
        except _REFUSALS:
            return ""

    def _render(self, turns: Sequence[Any]) -> str:
        return str(self._apply(turns, chat_template=self._source, tokenize=False, add_generation_prompt=True))


def _media(modality: str) -> dict[str, str]:
    """Some templates look at the type, and some for the key."""
    return {"type": str(modality), str(modality): ""}


def _items(messages: Sequence[Message]) -> int:
    return sum(isinstance(part, MediaPart) for message in messages for part in message.parts)
