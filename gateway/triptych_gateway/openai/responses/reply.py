"""The reply to a Responses request."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterator

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_gateway.openai.errors import error_json
from triptych_gateway.openai.logprobs import LogprobsArray, token_text
from triptych_gateway.openai.reports import fields_json, report_json
from triptych_gateway.openai.responses.schema import ResponsesRequest
from triptych_gateway.openai.sse import event_blocks
from triptych_gateway.openai.thinking import ThinkingCounter
from triptych_gateway.openai.turns import EVENTS_PER_TURN, taking_turns
from triptych_gateway.openai.types import GenerateStream, Json

_ECHOED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "top_logprobs"}
_ECHOED |= {"text", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "truncation"}
_DEFAULTS = {"text": {"format": {"type": "text"}}, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}


def _usage_json(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": fields_json(usage.prompt_tokens_details) | {"cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": fields_json(usage.completion_tokens_details),
        "total_tokens": usage.total_tokens,
    }


class ResponsesReply:
    """Builds a Response from Generate's events, as one JSON object or as a stream of events.

    Events refer to the response's own dicts, which grow in place, so each must be serialized before the next is made.
    """

    def __init__(self, body: ResponsesRequest, stream: GenerateStream, fetch_ms: float) -> None:
        accepted, self._generated = stream
        self._fetch_ms = fetch_ms
        self._output: list[Json] = []
        self._logprobs: list[pb.TokenLogprobs] = []  # Of tokens whose text has not come yet.
        self._thinking = ThinkingCounter()
        self._shows_reasoning = body.include_reasoning is not False
        self._splits_reasoning = accepted.splits_reasoning
        self._numbers = itertools.count()
        self._response: Json = {
            "id": body.request_id or f"resp_{accepted.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": accepted.model,
            "status": "in_progress",
            "output": self._output,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **_DEFAULTS,
            **body.model_dump(mode="json", include=_ECHOED, by_alias=True, exclude_none=True),
        }

    async def whole(self) -> Json:
        """Reads every event, and returns the finished Response for `json_pieces`."""
        async for _ in self._events():
            pass
        return self._response

    async def chunks(self) -> AsyncIterator[str]:
        """Yields the text of the server-sent events. A failure ends them with `error` and `response.failed`."""
        async for event in self._events_with_failure():
            for block in event_blocks(event | {"sequence_number": next(self._numbers)}, event["type"]):
                yield block

    async def _events_with_failure(self) -> AsyncIterator[Json]:
        try:
            async for event in self._events():
                yield event
        except RequestError as error:
            report = error_json(error.http_status, error.message, error.code, error.param)
            yield report["error"] | report | {"type": "error"}  # The SDK raises on the nested one.
            self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
            yield {"type": "response.failed", "response": self._response}

    async def _events(self) -> AsyncIterator[Json]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._response}
        async for generated in taking_turns(self._generated, EVENTS_PER_TURN):
            events = self._end(generated.finished) if generated.HasField("finished") else self._add(generated.delta)
            for event in events:
                yield event

    def _add(self, delta: pb.Delta) -> Iterator[Json]:
        """Appends a delta's thinking, text and tool calls to the output, and yields the events that say so."""
        self._keep_logprobs(delta)
        if delta.reasoning and self._shows_reasoning:
            if not self._output:
                yield from self._open_reasoning()
            self._output[-1]["content"][0]["text"] += delta.reasoning
            yield self._event("reasoning_text.delta", content_index=0, delta=delta.reasoning)
        if delta.text:
            if not self._output or self._output[-1]["type"] != "message":
                yield from self._open_message()
            logprobs = LogprobsArray(self._logprobs, token_text)
            self._logprobs = []
            part = self._output[-1]["content"][0]
            part["text"] += delta.text
            part["logprobs"].positions.extend(logprobs.positions)
            yield self._event("output_text.delta", content_index=0, delta=delta.text, logprobs=logprobs)
        for piece in delta.tool_calls:
            self._logprobs = []
            if piece.id:
                yield from self._open("fc", type="function_call", call_id=piece.id, name=piece.name, arguments="")
            self._output[-1]["arguments"] += piece.arguments
            yield self._event("function_call_arguments.delta", delta=piece.arguments)

    def _keep_logprobs(self, delta: pb.Delta) -> None:
        """Those of the thinking have no place, nor have those of the line breaks after it."""
        if not self._splits_reasoning:
            self._logprobs += delta.logprobs
            return
        answered = self._thinking.answer_logprobs(delta)
        self._logprobs = [*answered] if len(answered) < len(delta.logprobs) else [*self._logprobs, *answered]
        is_first_text = delta.text and not any(item["type"] == "message" for item in self._output)
        if is_first_text and not delta.text.startswith("\n"):
            self._logprobs = [*itertools.dropwhile(lambda each: not each.chosen.text.strip(b"\n"), self._logprobs)]

    def _end(self, finished: pb.Finished) -> Iterator[Json]:
        """Closes the last item, and yields the events that end the response."""
        cut_off = finished.choices[0].finish_reason == pb.FINISH_REASON_LENGTH
        status = "incomplete" if cut_off else "completed"
        if not self._output or (self._output[-1]["type"] == "reasoning" and not cut_off):
            yield from self._open_message()
        yield from self._close(status)
        self._response |= {"status": status, "usage": _usage_json(finished.usage)}
        if cut_off:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response |= report_json(finished, self._fetch_ms)
        yield {"type": f"response.{status}", "response": self._response}

    def _open(self, id_prefix: str, **fields: object) -> Iterator[Json]:
        """Closes the current output item, if there is one, and starts a new one with these fields."""
        if self._output:
            yield from self._close("completed")
        self._output.append({"id": f"{id_prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields})
        yield self._event("output_item.added", item=self._output[-1])

    def _open_message(self) -> Iterator[Json]:
        yield from self._open("msg", type="message", role="assistant", content=[])
        part = {"type": "output_text", "text": "", "annotations": [], "logprobs": LogprobsArray([], token_text)}
        self._output[-1]["content"].append(part)
        yield self._event("content_part.added", content_index=0, part=part)

    def _open_reasoning(self) -> Iterator[Json]:
        yield from self._open("rs", type="reasoning", summary=[], content=[])
        part = {"type": "reasoning_text", "text": ""}
        self._output[-1]["content"].append(part)
        yield self._event("content_part.added", content_index=0, part=part)

    def _close(self, status: str) -> Iterator[Json]:
        item = self._output[-1]
        if item["type"] == "message":
            part = item["content"][0]
            yield self._event("output_text.done", content_index=0, text=part["text"], logprobs=part["logprobs"])
            yield self._event("content_part.done", content_index=0, part=part)
        elif item["type"] == "reasoning":
            part = item["content"][0]
            yield self._event("reasoning_text.done", content_index=0, text=part["text"])
            yield self._event("content_part.done", content_index=0, part=part)
        else:
            yield self._event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        item["status"] = status
        yield self._event("output_item.done", item=item)

    def _event(self, kind: str, **fields: object) -> Json:
        """An event about the newest output item."""
        event: Json = {"type": f"response.{kind}", "output_index": len(self._output) - 1}
        if "item" not in fields:
            event["item_id"] = self._output[-1]["id"]
        return event | fields
