"""The ways in which models write a call to a tool. Each is a `CallFormat`, which writes, reads and enforces it."""

from triptych_llm.structured_output.calls.base import CallFormat
from triptych_llm.structured_output.calls.gemma import GEMMA
from triptych_llm.structured_output.calls.json_objects import BARE, TAGGED
from triptych_llm.structured_output.calls.key_values import GLM, GLM_ON_LINES, QWEN_XML
from triptych_llm.structured_output.calls.mistral import (
    MISTRAL_LIST,
    MISTRAL_NAMED,
    MISTRAL_NAMED_WITH_ID,
    MISTRAL_SPACED_LIST,
)

__all__ = ["BARE", "FORMATS", "TAGGED", "CallFormat"]

FORMATS: tuple[CallFormat, ...] = (
    TAGGED,
    BARE,
    QWEN_XML,
    GLM,
    GLM_ON_LINES,
    GEMMA,
    MISTRAL_LIST,
    MISTRAL_SPACED_LIST,
    MISTRAL_NAMED,
    MISTRAL_NAMED_WITH_ID,
)
