"""The reply to a chat request."""

from collections.abc import AsyncIterator, Sequence

from triptych.v1 import llm_pb2 as pb
from triptych_gateway.openai.chat.schema import ChatRequest
from triptych_gateway.openai.choices.reply import ChoicesReply
from triptych_gateway.openai.logprobs import LogprobsArray
from triptych_gateway.openai.thinking import ThinkingCounter
from triptych_gateway.openai.types import GenerateStream, Json


class ChatReply(ChoicesReply):
    """Builds a chat completion, whose choices are assistant messages with thinking, text and calls.

    A request with the older `functions` gets its one call as `function_call`.
    """

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, stream: GenerateStream, fetch_ms: float) -> None:
        super().__init__(body, [stream], fetch_ms)
        self._wants_logprobs = body.logprobs
        self._has_reasoning = stream[0].splits_reasoning
        self._hides_reasoning = self._has_reasoning and body.include_reasoning is False
        self._echo = body.echoed_text()
        self._has_functions = bool(body.functions)
        if self._has_functions:
            self.finish_reason_of_calls = "function_call"

    def _deltas(self) -> AsyncIterator[pb.Delta]:
        return self._without_reasoning(super()._deltas()) if self._hides_reasoning else super()._deltas()

    async def _without_reasoning(self, deltas: AsyncIterator[pb.Delta]) -> AsyncIterator[pb.Delta]:
        """Its log probabilities go too, since they spell it out."""
        counters = [ThinkingCounter() for _ in self._choices]
        async for delta in deltas:
            delta.reasoning = ""
            del delta.logprobs[: len(delta.logprobs) - len(counters[delta.index].answer_logprobs(delta))]
            yield delta

    def _reply_fields(self) -> Json:
        return self._prompts[0].fields()

    def _choice_fields(self, index: int, deltas: Sequence[pb.Delta]) -> Json:
        calls: dict[int, list[pb.ToolCallDelta]] = {}
        for piece in (piece for delta in deltas for piece in delta.tool_calls):
            calls.setdefault(piece.index, []).append(piece)
        text = self._echo + "".join(delta.text for delta in deltas)
        message: Json = {"role": "assistant", "content": text if text or not calls else None, "refusal": None}
        if self._has_reasoning:
            message["reasoning"] = "".join(delta.reasoning for delta in deltas) or None
        if calls and self._has_functions:
            message["function_call"] = _function_json(calls[0])
        elif calls:
            message["tool_calls"] = list(map(_call_json, calls.values()))
        return {"message": message} | (self._logprobs(deltas) if self._wants_logprobs else {})

    def _first_chunk_fields(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": self._echo}}

    def _chunk_fields(self, delta: pb.Delta) -> Json:
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            fields["reasoning"] = delta.reasoning
        if pieces := delta.tool_calls:
            if self._has_functions:
                fields["function_call"] = _function_json(pieces)
            else:
                fields["tool_calls"] = [{"index": piece.index} | _call_json([piece]) for piece in pieces]
        return {"delta": fields} | (self._logprobs([delta]) if delta.logprobs else {})

    def _logprobs(self, deltas: Sequence[pb.Delta]) -> Json:
        content = LogprobsArray([position for delta in deltas for position in delta.logprobs], self._spell)
        return {"logprobs": {"content": content, "refusal": None}}


def _call_json(pieces: Sequence[pb.ToolCallDelta]) -> Json:
    """A tool call from its deltas. Only a call's first delta has its id and name."""
    function = {"function": _function_json(pieces)}
    return {"id": pieces[0].id, "type": "function"} | function if pieces[0].id else function


def _function_json(pieces: Sequence[pb.ToolCallDelta]) -> Json:
    arguments = {"arguments": "".join(piece.arguments for piece in pieces)}
    return {"name": pieces[0].name} | arguments if pieces[0].id else arguments
