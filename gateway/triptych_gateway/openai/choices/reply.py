"""The logic that chat and text completion replies share."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_gateway.openai.choices.prompt import PromptReport
from triptych_gateway.openai.choices.schema import ChoicesRequest
from triptych_gateway.openai.json_text import ScalarArray
from triptych_gateway.openai.logprobs import token_spelling
from triptych_gateway.openai.reports import fields_json, report_json
from triptych_gateway.openai.sse import DONE, error_event, event_blocks, sse_event
from triptych_gateway.openai.turns import EVENTS_PER_TURN, taking_turns
from triptych_gateway.openai.types import GenerateStream, Json

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


class ChoicesReply(ABC):
    """Builds a reply with `choices` from Generate's events, as one JSON object or as a stream of chunks.

    There is one stream for each prompt. The prompts run concurrently, but their streams are read one after another.
    Subclasses supply the fields within a choice.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str
    finish_reason_of_calls = "tool_calls"

    def __init__(self, body: ChoicesRequest, streams: Sequence[GenerateStream], fetch_ms: float) -> None:
        self._streams = streams
        self._prompts = [PromptReport(body, accepted) for accepted, _ in streams]
        self._fetch_ms = fetch_ms
        self._n = body.n or 1
        self._choices = range(len(streams) * self._n)
        self._spell = token_spelling(body.return_tokens_as_token_ids)
        self._wants_token_ids = body.return_token_ids
        self._scores_prompts = body.num_prompt_logprobs is not None
        options = body.stream_options
        self._continuous_usage = bool(options and options.continuous_usage_stats)
        self._include_usage = self._continuous_usage or bool(options and options.include_usage)
        first, _ = streams[0]
        reply_id = f"{self.id_prefix}-{body.request_id or first.request_id}"
        self._head = {"id": reply_id, "created": int(time.time()), "model": first.model}
        self._usages = [accepted.usage for accepted, _ in streams]
        if first.splits_reasoning:  # So that every chunk's usage has the same fields.
            first.usage.completion_tokens_details.SetInParent()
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

    def _reply_fields(self) -> Json:
        """More fields for the top level of an unstreamed reply, or of a stream's first chunk."""
        return {}

    async def whole(self) -> Json:
        """Reads every event, and returns the unstreamed reply for `json_pieces`, which makes one choice at a time."""
        deltas: list[list[pb.Delta]] = [[] for _ in self._choices]
        async for delta in taking_turns(self._deltas(), EVENTS_PER_TURN):
            deltas[delta.index].append(delta)
        choices = (
            self._choice(index, self._choice_fields(index, each), each) | self._ending(each[-1])
            for index, each in enumerate(deltas)
        )
        reply = self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return reply | self._reply_fields() | self._report()

    async def chunks(self) -> AsyncIterator[str]:
        """Yields the reply as server-sent events. The last chunk carries the media and timings.

        A choice's first chunk is sent at once, unless it has to wait for its prompt's log probabilities.
        """
        num_started = 0 if self._scores_prompts else len(self._choices)
        for block in self._first_chunks(range(num_started)):
            yield block
        num_open = len(self._choices)
        last = self._chunk()
        try:
            async for delta in self._deltas():
                if delta.index >= num_started:
                    for block in self._first_chunks(range(num_started, num_started + self._n)):
                        yield block
                    num_started += self._n
                has_output = delta.text or delta.reasoning or delta.tool_calls or delta.logprobs
                if has_output or (self._wants_token_ids and delta.token_ids):
                    yield sse_event(self._chunk(self._choice(delta.index, self._chunk_fields(delta), [delta])))
                if delta.finish_reason:
                    last = self._chunk(self._choice(delta.index, self._chunk_fields(pb.Delta())) | self._ending(delta))
                    num_open -= 1
                    if num_open:  # The final chunk is held back, to carry the report.
                        yield sse_event(last)
        except RequestError as error:
            yield error_event(error)
            return
        if self._include_usage:
            yield sse_event(last)
            last = self._chunk() | {"usage": self._usage()}
        yield sse_event(last | self._report())
        yield DONE

    def _first_chunks(self, indexes: range) -> Iterator[str]:
        """Yields the chunks that open these choices, in blocks, since what they tell of a prompt may be long."""
        for index in indexes:
            if fields := self._first_chunk_fields(index):
                chunk = self._chunk(self._choice(index, fields))
                yield from event_blocks(chunk if index else chunk | self._reply_fields())

    def _chunk(self, *choices: Json) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        if self._include_usage:
            chunk["usage"] = self._usage() if self._continuous_usage else None
        return chunk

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
                elif event.HasField("prompt_logprobs"):
                    self._prompts[number].add(event.prompt_logprobs)
                elif event.HasField("finished"):
                    self._usages[number] = event.finished.usage
                    self._slowest = max(event.finished, self._slowest, key=lambda each: each.timings.total_ms)

    def _choice(self, index: int, fields: Json, deltas: Sequence[pb.Delta] = ()) -> Json:
        """A choice, or a chunk's piece of one, that has not ended."""
        choice = {"index": index, "logprobs": None, **fields, "finish_reason": None}
        if self._wants_token_ids:
            choice["token_ids"] = ScalarArray(token_id for delta in deltas for token_id in delta.token_ids)
        return choice

    def _ending(self, last: pb.Delta) -> Json:
        """Why a choice ended. `stop_reason` is the request's own stop string or stop token, if one ended it."""
        stop = last.WhichOneof("stop_reason")
        by_calls = last.finish_reason == pb.FINISH_REASON_TOOL_CALLS
        return {
            "finish_reason": self.finish_reason_of_calls if by_calls else _FINISH_REASONS.get(last.finish_reason),
            "stop_reason": getattr(last, stop) if stop else None,
        }

    def _usage(self) -> Json:
        return _summed([fields_json(usage) for usage in self._usages])

    def _report(self) -> Json:
        return report_json(self._slowest, self._fetch_ms)


def _summed(records: Sequence[Json]) -> Json:
    """Adds up nested dicts of numbers that have the same keys."""
    columns = {name: [record[name] for record in records] for name in records[0]}
    return {name: _summed(values) if isinstance(values[0], dict) else sum(values) for name, values in columns.items()}
