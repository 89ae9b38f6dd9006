"""Writes the events of Generate, and the records of usage in them."""

from collections.abc import Iterable, Sequence

from triptych.v1 import llm_pb2 as pb
from triptych_common.media import Modality
from triptych_common.rpc import wire
from triptych_llm.serving.chat import Accepted, Event, Finished
from triptych_llm.serving.output_processor import Delta, TokenLogprob
from triptych_llm.serving.prompt_logprobs import PromptLogprobs
from triptych_llm.usage import MediaReport, Usage

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}
_CACHE_OUTCOMES = {
    None: pb.CACHE_OUTCOME_UNSPECIFIED,
    "miss": pb.CACHE_OUTCOME_MISS,
    "embedding": pb.CACHE_OUTCOME_EMBEDDING,
    "kv": pb.CACHE_OUTCOME_KV,
    "supplied": pb.CACHE_OUTCOME_SUPPLIED,
}


class EventWriter:
    """Writes the events of one call."""

    def __init__(self, request_id: str, model: str, continuous_usage: bool) -> None:
        self._request_id = request_id
        self._model = model
        self._continuous_usage = continuous_usage
        self._usage = pb.Usage()  # Accepted's. Copying it to each Delta costs far less than writing it anew.

    def write(self, event: Event) -> pb.GenerateResponse:
        reply = pb.GenerateResponse()
        if isinstance(event, Delta):
            self._fill_delta(reply.delta, event)
        elif isinstance(event, PromptLogprobs):
            reply.prompt_logprobs.positions.extend(_write_logprobs(event.positions))
        elif isinstance(event, Accepted):
            self._usage = write_usage(event.usage)
            reply.accepted.CopyFrom(self._write_accepted(event))
        else:
            reply.finished.CopyFrom(_write_finished(event))
        return reply

    def _write_accepted(self, accepted: Accepted) -> pb.Accepted:
        return pb.Accepted(
            request_id=self._request_id,
            model=self._model,
            usage=self._usage,
            prompt_token_ids=accepted.prompt_token_ids,
            prompt_text=accepted.prompt_text,
            splits_reasoning=accepted.splits_reasoning,
            audio_seconds=accepted.usage.audio_seconds,
        )

    def _fill_delta(self, message: pb.Delta, delta: Delta) -> None:
        message.index = delta.index
        message.text = delta.text
        message.token_ids.extend(delta.token_ids)
        if delta.num_reasoning_tokens:
            message.reasoning = delta.reasoning
            message.reasoning_tokens = delta.num_reasoning_tokens
        for call in delta.calls:
            message.tool_calls.add(**call._asdict())
        if delta.logprobs:
            message.logprobs.extend(_write_logprobs(delta.logprobs))
        if delta.finish_reason:
            message.finish_reason = _FINISH_REASONS[delta.finish_reason]
            if isinstance(delta.stop_reason, str):
                message.stop_string = delta.stop_reason
            elif delta.stop_reason is not None:
                message.stop_token_id = delta.stop_reason
        if delta.usage:
            message.cached_tokens = delta.usage.cached_tokens
            if self._continuous_usage:
                self._fill_usage(message.usage, delta.usage)

    def _fill_usage(self, message: pb.Usage, usage: Usage) -> None:
        message.CopyFrom(self._usage)
        message.completion_tokens = usage.completion_tokens
        message.total_tokens = message.prompt_tokens + usage.completion_tokens
        message.prompt_tokens_details.cached_tokens = usage.cached_tokens
        if usage.reasoning_tokens is not None:
            message.completion_tokens_details.reasoning_tokens = usage.reasoning_tokens
        if prediction := usage.prediction:
            message.completion_tokens_details.accepted_prediction_tokens = prediction.accepted_tokens
            message.completion_tokens_details.rejected_prediction_tokens = prediction.rejected_tokens


def _write_finished(finished: Finished) -> pb.Finished:
    reasons = enumerate(finished.reasons)
    return pb.Finished(
        choices=[pb.ChoiceEnd(index=index, finish_reason=_FINISH_REASONS[reason]) for index, reason in reasons],
        usage=write_usage(finished.usage),
        media=map(write_media, finished.media),
        timings=pb.Timings(**finished.timings.as_ms()),
    )


def _write_logprobs(positions: Iterable[Sequence[TokenLogprob]]) -> list[pb.TokenLogprobs]:
    spelled = ([pb.Logprob(**each._asdict()) for each in position] for position in positions)
    return [pb.TokenLogprobs(chosen=chosen, top=top) for chosen, *top in spelled]


def write_usage(usage: Usage) -> pb.Usage:
    return pb.Usage(**usage.as_dict())


def write_media(report: MediaReport) -> pb.MediaReport:
    return pb.MediaReport(
        modality=wire.MODALITIES[Modality.DOCUMENT if report.pages else report.modality],
        tokens=report.tokens,
        stored_rows=report.tokens,
        size=wire.write_size(report.canvas),
        downsized=report.downsized,
        cache=_CACHE_OUTCOMES[report.cache],
        tiles=report.tiles,
        reused_tiles=report.reused_tiles,
        pages=report.pages,
        omitted_pages=report.omitted_pages,
    )
