"""Generate's events as a chat or text completion, whole or in chunks."""

import codecs
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_gateway.openai.chat.schema import ChatRequest
from triptych_gateway.openai.choices.schema import ChoicesRequest, CompletionRequest
from triptych_gateway.openai.reports import (
    DONE,
    Answer,
    Json,
    error_event,
    fields_json,
    logprobs_json,
    report_json,
    server_sent,
    token_text,
)

_FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class ChoicesReply(ABC):
    """`answers` has one for each prompt. They run together, and are passed on one after another."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, body: ChoicesRequest, answers: Sequence[Answer], fetch_ms: float) -> None:
        first, options = answers[0][0], body.stream_options
        self._answers, self._fetch_ms, self._n = answers, fetch_ms, body.n or 1
        self._choices = range(len(answers) * self._n)
        self._continuous_usage = bool(options and options.continuous_usage_stats)
        self._last_usage = self._continuous_usage or bool(options and options.include_usage)
        self._head = {"id": f"{self.id_prefix}-{first.request_id}", "created": int(time.time()), "model": first.model}
        self._usages, self._slowest = [accepted.usage for accepted, _ in answers], pb.Finished()

    @abstractmethod
    def _whole(self, index: int, deltas: Sequence[pb.Delta]) -> Json:
        """A choice's own fields."""

    @abstractmethod
    def _opening(self, index: int) -> Json | None:
        """Those of its first chunk, if that need not wait for a token."""

    @abstractmethod
    def _piece(self, delta: pb.Delta) -> Json:
        """Those of a later chunk."""

    async def whole(self) -> Json:
        deltas: list[list[pb.Delta]] = [[] for _ in self._choices]
        async for delta in self._deltas():
            deltas[delta.index].append(delta)
        choices = [_choice(i, self._whole(i, each), each[-1].finish_reason) for i, each in enumerate(deltas)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()} | self._report()

    async def chunks(self) -> AsyncIterator[str]:
        head = self._head | {"object": self.chunk_kind} | ({"usage": None} if self._last_usage else {})

        def chunk(choice: Json) -> Json:
            return head | {"choices": [choice]} | ({"usage": self._usage()} if self._continuous_usage else {})

        for index in self._choices:
            if opening := self._opening(index):
                yield server_sent(chunk(_choice(index, opening)))
        open_choices, last = len(self._choices), head
        try:
            async for delta in self._deltas():
                if delta.text or delta.tool_calls or delta.logprobs:
                    yield server_sent(chunk(_choice(delta.index, self._piece(delta))))
                if delta.finish_reason:
                    last = chunk(_choice(delta.index, self._piece(pb.Delta()), delta.finish_reason))
                    if open_choices := open_choices - 1:  # The very last waits for the report.
                        yield server_sent(last)
        except RequestError as error:
            yield error_event(error)
            return
        if self._last_usage:
            yield server_sent(last)
            last = head | {"choices": [], "usage": self._usage()}
        yield server_sent(last | self._report())
        yield DONE

    async def _deltas(self) -> AsyncIterator[pb.Delta]:
        for number, (_, events) in enumerate(self._answers):
            async for event in events:
                if event.HasField("delta"):
                    delta = event.delta
                    delta.index += number * self._n
                    if self._continuous_usage:
                        self._usages[number] = delta.usage
                    yield delta
                elif event.HasField("finished"):
                    self._usages[number] = event.finished.usage
                    self._slowest = max(event.finished, self._slowest, key=lambda each: each.timings.total_ms)

    def _usage(self) -> Json:
        return _summed([fields_json(usage) for usage in self._usages])

    def _report(self) -> Json:
        return report_json(self._slowest, self._fetch_ms)


def _choice(index: int, fields: Json, reason: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED) -> Json:
    return {"index": index, "logprobs": None, **fields, "finish_reason": _FINISH_REASONS.get(reason)}


def _summed(records: Sequence[Json]) -> Json:
    columns = {name: [record[name] for record in records] for name in records[0]}
    return {name: _summed(values) if isinstance(values[0], dict) else sum(values) for name, values in columns.items()}


class ChatReply(ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, answer: Answer, fetch_ms: float) -> None:
        super().__init__(body, [answer], fetch_ms)
        self._wants_logprobs = body.logprobs

    def _whole(self, index: int, deltas: Sequence[pb.Delta]) -> Json:
        calls: dict[int, list[pb.ToolCallDelta]] = {}
        for piece in (piece for delta in deltas for piece in delta.tool_calls):
            calls.setdefault(piece.index, []).append(piece)
        message: Json = {"role": "assistant", "content": "".join(delta.text for delta in deltas), "refusal": None}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": list(map(_call_json, calls.values()))}
        return {"message": message} | (_chat_logprobs(deltas) if self._wants_logprobs else {})

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _piece(self, delta: pb.Delta) -> Json:
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.tool_calls:
            fields["tool_calls"] = [{"index": piece.index} | _call_json([piece]) for piece in delta.tool_calls]
        return {"delta": fields} | (_chat_logprobs([delta]) if delta.logprobs else {})


def _call_json(pieces: Sequence[pb.ToolCallDelta]) -> Json:
    first, arguments = pieces[0], {"arguments": "".join(piece.arguments for piece in pieces)}
    if not first.id:
        return {"function": arguments}
    return {"id": first.id, "type": "function", "function": {"name": first.name} | arguments}


def _chat_logprobs(deltas: Sequence[pb.Delta]) -> Json:
    content = [logprobs_json(position) for delta in deltas for position in delta.logprobs]
    return {"logprobs": {"content": content, "refusal": None}}


class CompletionReply(ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, answers: Sequence[Answer], fetch_ms: float) -> None:
        super().__init__(body, answers, fetch_ms)
        self._echoes = [prompt if body.echo else "" for prompt in body.prompts for _ in range(self._n)]
        self._wants_logprobs = body.logprobs is not None
        self._offsets = [0 for _ in self._choices]
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in self._choices]

    def _whole(self, index: int, deltas: Sequence[pb.Delta]) -> Json:
        text = self._echoes[index] + "".join(delta.text for delta in deltas)
        return {"text": text} | (self._logprobs(deltas) if self._wants_logprobs else {})

    def _opening(self, index: int) -> Json | None:
        return {"text": self._echoes[index]} if self._echoes[index] else None

    def _piece(self, delta: pb.Delta) -> Json:
        return {"text": delta.text} | (self._logprobs([delta]) if delta.logprobs else {})

    def _logprobs(self, deltas: Sequence[pb.Delta]) -> Json:
        index, offsets = deltas[0].index, []
        positions = [position for delta in deltas for position in delta.logprobs]
        for position in positions:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].decode(position.chosen.text))
        table = {
            "tokens": [token_text(each.chosen) for each in positions],
            "token_logprobs": [each.chosen.logprob for each in positions],
            "top_logprobs": [{token_text(t): t.logprob for t in (*each.top, each.chosen)} for each in positions],
            "text_offset": offsets,
        }
        return {"logprobs": table}
