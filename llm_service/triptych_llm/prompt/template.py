"""Renders messages with a model's chat template."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from triptych_common.checkpoint import Checkpoint
from triptych_common.errors import InvalidRequest, StartupError, Unsupported
from triptych_llm.request import Message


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
    def __init__(self, source: str | None, apply: Callable[..., Any], placeholder: str | None) -> None:
        """`apply` is a transformers tokenizer's apply_chat_template, which runs Jinja in a sandbox."""
        self._source, self._apply, self._placeholder = source, apply, placeholder
        self._takes_parts = False
        try:
            probe = [{"type": "image"}, {"type": "text", "text": "?"}] if placeholder else "?"
            rendered = self._render([{"role": "user", "content": probe}]) if source else ""
            self._takes_parts = placeholder is not None and placeholder in rendered
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template is not valid Jinja: line {error.lineno}: {error}") from None
        except (jinja2.TemplateError, TypeError):
            pass  # It wants strings.

    def render(self, messages: Sequence[Message], escape: Callable[[str], str]) -> str:
        """The prompt up to the start of the answer, with one placeholder for each media item."""
        if self._source is None:
            raise Unsupported("This model has no chat template; start it with --chat-template.", "messages")
        turns = [
            {"role": message.role, "content": self._content(message, escape)}
            | ({"name": escape(message.name)} if message.name else {})
            for message in messages
        ]
        try:
            return self._render(turns)
        except (jinja2.TemplateError, TypeError) as error:
            raise InvalidRequest(f"The chat template refused the messages: {error}", "messages") from None

    def _content(self, message: Message, escape: Callable[[str], str]) -> str | list[dict[str, str]]:
        parts = message.parts or ("",)
        if not self._takes_parts:
            return "\n".join(escape(part) if isinstance(part, str) else str(self._placeholder) for part in parts)
        return [
            {"type": "text", "text": escape(part)} if isinstance(part, str) else {"type": part.modality.value}
            for part in parts
        ]

    def _render(self, turns: Sequence[Any]) -> str:
        return str(self._apply(turns, chat_template=self._source, tokenize=False, add_generation_prompt=True))
