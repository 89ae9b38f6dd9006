"""The logic that chat and text completion replies share."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_gateway.openai.choices.schema import ChoicesRequest
from triptych_gateway.openai.reports import fields_json, report_json
from triptych_gateway.openai.sse import DONE, error_event, sse_event
from triptych_gateway.openai.turns import EVENTS_PER_TURN, taking_turns
from triptych_gateway.openai.types import GenerateStream, Json

_FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class ChoicesReply(ABC):
    """Builds a reply with `choices` from Generate's events, as one JSON object or as a stream of chunks.

    There is one stream for each prompt. The prompts run concurrently, but their streams are read one after another.
    Subclasses supply the fields within a choice.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesRequest, streams: Sequence[GenerateStream], fetch_ms: float) -> None:
        self._streams = streams
        self._fetch_ms = fetch_ms
        self._n = body.n or 1
        self._choices = range(len(streams) * self._n)
        options = body.stream_options
        self._continuous_usage = bool(options and options.continuous_usage_stats)
        self._include_usage = self._continuous_usage or bool(options and options.include_usage)
        first, _ = streams[0]
        self._head = {"id": f"{self.id_prefix}-{first.request_id}", "created": int(time.time()), "model": first.model}
        self._usages = [accepted.usage for accepted, _ in streams]
        self._slowest = pb.Finished()  # The reply reports the timings of the slowest prompt.

    @abstractmethod
    def _choice_fields(self, index: int, deltas: Sequence[pb.Delta]) -> Json:
        """The fields of a choice in an unstreamed reply, from all of its deltas."""

    @abstractmethod
    def _first_chunk_fields(self, index: int) -> Json | None:
        """The fields of a chunk that is sent before the choice's first token, or None if there is no such chunk."""

    @abstractmethod
    def _chunk_fields(self, delta: pb.Delta) -> Json:
        """The fields of the chunk for one delta."""

    async def whole(self) -> Json:
        """Reads every event, and returns the unstreamed reply for `json_pieces`, which makes one choice at a time."""
        deltas: list[list[pb.Delta]] = [[] for _ in self._choices]
        async for delta in taking_turns(self._deltas(), EVENTS_PER_TURN):
            deltas[delta.index].append(delta)
        choices = (_choice(i, self._choice_fields(i, each), each[-1].finish_reason) for i, each in enumerate(deltas))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()} | self._report()

    async def chunks(self) -> AsyncIterator[str]:
        """Yields the reply as server-sent events. The last chunk carries the media and timings."""
        head = self._head | {"object": self.chunk_object} | ({"usage": None} if self._include_usage else {})

        def chunk(choice: Json) -> Json:
            return head | {"choices": [choice]} | ({"usage": self._usage()} if self._continuous_usage else {})

        for index in self._choices:
            if opening := self._first_chunk_fields(index):
                yield sse_event(chunk(_choice(index, opening)))
        open_choices = len(self._choices)
        last = head
        try:
            async for delta in self._deltas():
                if delta.text or delta.tool_calls or delta.logprobs:
                    yield sse_event(chunk(_choice(delta.index, self._chunk_fields(delta))))
                if delta.finish_reason:
                    last = chunk(_choice(delta.index, self._chunk_fields(pb.Delta()), delta.finish_reason))
                    open_choices -= 1
                    if open_choices:  # The final chunk is held back, to carry the report.
                        yield sse_event(last)
        except RequestError as error:
            yield error_event(error)
            return
        if self._include_usage:
            yield sse_event(last)
            last = head | {"choices": [], "usage": self._usage()}
        yield sse_event(last | self._report())
        yield DONE

    async def _deltas(self) -> AsyncIterator[pb.Delta]:
        """Yields every delta, with its choice numbered across prompts, and records usage and timings on the way."""
        for number, (_, events) in enumerate(self._streams):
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
    """Adds up nested dicts of numbers that have the same keys."""
    columns = {name: [record[name] for record in records] for name in records[0]}
    return {name: _summed(values) if isinstance(values[0], dict) else sum(values) for name, values in columns.items()}
