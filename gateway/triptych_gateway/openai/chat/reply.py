"""The reply to a chat request."""

from collections.abc import Sequence

from triptych.v1 import llm_pb2 as pb
from triptych_gateway.openai.chat.schema import ChatRequest
from triptych_gateway.openai.choices.reply import ChoicesReply
from triptych_gateway.openai.logprobs import LogprobsArray
from triptych_gateway.openai.types import GenerateStream, Json


class ChatReply(ChoicesReply):
    """Builds a chat completion, whose choices are assistant messages with text and tool calls."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, stream: GenerateStream, fetch_ms: float) -> None:
        super().__init__(body, [stream], fetch_ms)
        self._wants_logprobs = body.logprobs

    def _choice_fields(self, index: int, deltas: Sequence[pb.Delta]) -> Json:
        calls: dict[int, list[pb.ToolCallDelta]] = {}
        for piece in (piece for delta in deltas for piece in delta.tool_calls):
            calls.setdefault(piece.index, []).append(piece)
        message: Json = {"role": "assistant", "content": "".join(delta.text for delta in deltas), "refusal": None}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": list(map(_call_json, calls.values()))}
        return {"message": message} | (_chat_logprobs(deltas) if self._wants_logprobs else {})

    def _first_chunk_fields(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _chunk_fields(self, delta: pb.Delta) -> Json:
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.tool_calls:
            fields["tool_calls"] = [{"index": piece.index} | _call_json([piece]) for piece in delta.tool_calls]
        return {"delta": fields} | (_chat_logprobs([delta]) if delta.logprobs else {})


def _call_json(pieces: Sequence[pb.ToolCallDelta]) -> Json:
    """A tool call from its deltas. Only a call's first delta has its id and name."""
    first = pieces[0]
    arguments = {"arguments": "".join(piece.arguments for piece in pieces)}
    if not first.id:
        return {"function": arguments}
    return {"id": first.id, "type": "function", "function": {"name": first.name} | arguments}


def _chat_logprobs(deltas: Sequence[pb.Delta]) -> Json:
    content = LogprobsArray([position for delta in deltas for position in delta.logprobs])
    return {"logprobs": {"content": content, "refusal": None}}
