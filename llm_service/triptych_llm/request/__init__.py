"""The parts of a request. Each checks itself when it is made, and nothing downstream checks it again."""

from triptych_llm.request.calls import Request, SpeechRequest, WordTimes
from triptych_llm.request.checks import require
from triptych_llm.request.decoding import SamplingParams, Stopping, TokenLimits
from triptych_llm.request.lora import BASE, LoraRequest
from triptych_llm.request.messages import MediaForm, MediaPart, Message, ToolCall
from triptych_llm.request.prompting import MediaOptions, PromptOptions
from triptych_llm.request.reporting import OutputOptions
from triptych_llm.request.structure import ResponseFormat, Tool, Tools

__all__ = [
    "BASE",
    "LoraRequest",
    "MediaForm",
    "MediaOptions",
    "MediaPart",
    "Message",
    "OutputOptions",
    "PromptOptions",
    "Request",
    "ResponseFormat",
    "SamplingParams",
    "SpeechRequest",
    "Stopping",
    "TokenLimits",
    "Tool",
    "ToolCall",
    "Tools",
    "WordTimes",
    "require",
]
