"""The ways in which models mark their thinking."""

from collections.abc import Container
from dataclasses import dataclass

from triptych_common.errors import StartupError


@dataclass(frozen=True)
class ReasoningFormat:
    """Thinking comes first in an output, between two markers. Each may be a token of its own, or plain text."""

    opener: str
    closer: str
    parser_names: tuple[str, ...]  # vLLM's, for --reasoning-parser.
    label: str = ""  # It follows the opener, and is no part of the thinking.
    switch: str = ""  # A token without which in its prompt the model does not mean to think.

    @property
    def markers(self) -> tuple[str, str]:
        return self.opener, self.closer

    def is_in(self, text: str) -> bool:
        return self.opener in text or self.closer in text

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self.opener + self.label).rstrip())


THINK_TAGS = ReasoningFormat("<think>", "</think>", ("qwen3", "deepseek_r1", "glm45", "glm47", "olmo3"))
THOUGHT_CHANNEL = ReasoningFormat("<|channel>", "<channel|>", ("gemma4",), label="thought\n", switch="<|think|>")
THINK_BRACKETS = ReasoningFormat("[THINK]", "[/THINK]", ("mistral",))

_FORMATS = (THINK_TAGS, THOUGHT_CHANNEL, THINK_BRACKETS)


def find_reasoning_format(
    jinja: str, controls: Container[str], vocabulary: Container[str], parser_name: str | None = None
) -> ReasoningFormat | None:
    """The format that the chat template writes, or whose markers are among the tokenizer's control tokens.

    Ordinary tokens do not show that a model thinks: Qwen's instruct models have `<think>` too. There it takes
    `parser_name`, which is --reasoning-parser.
    """
    written = [form for form in _FORMATS if form.is_in(jinja)]
    own = written or [form for form in _FORMATS if all(marker in controls for marker in form.markers)]
    if not parser_name:
        return own[0] if own else None
    for form in own or [form for form in _FORMATS if all(marker in vocabulary for marker in form.markers)]:
        if parser_name in form.parser_names:
            return form
    marks = f"marks its thinking with {own[0].opener}" if own else "has no such markers in its template or its tokens"
    raise StartupError(f"--reasoning-parser {parser_name} does not fit this model, which {marks}; leave it out")
