"""The running record of one request, from which every report of it is made. Times are by time.perf_counter."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opentelemetry import trace

from triptych_common.telemetry.tracing import Tracer
from triptych_common.telemetry.usage import Attempt, Timings, Usage, UsageRecord
from triptych_common.telemetry.usage_log import UsageLog
from triptych_llm.speculation.sources import DraftCounts
from triptych_llm.telemetry.metrics import RequestMetrics


@dataclass
class SequenceTimes:
    """When a sequence reached each stage in the engine. Zero means not yet."""

    created_at: float = field(default_factory=time.perf_counter)
    admitted_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    prefill_s: float = 0.0  # The steps that it was in before its first token.

    def admit(self, now: float) -> None:
        self.admitted_at = self.admitted_at or now

    def add_step(self, seconds: float) -> None:
        if not self.first_token_at:
            self.prefill_s += seconds

    def add_token(self, now: float) -> float:
        """Gives the seconds since the token before, or zero for the first."""
        gap_s = now - (self.last_token_at or now)
        self.first_token_at = self.first_token_at or now
        self.last_token_at = now
        return gap_s


class RequestStats:
    """A request's usage and timings. It keeps the metrics up to date, and at its end writes the log and the span."""

    def __init__(self, attempt: Attempt, usage_log: UsageLog, metrics: RequestMetrics, tracer: Tracer) -> None:
        self.request_id = attempt.request_id
        self.usage = Usage()
        self._attempt = attempt
        self._usage_log = usage_log
        self._metrics = metrics
        self._tracer = tracer
        self._num_choices = 1
        self._is_closed = False
        self._arrived_at = time.perf_counter()
        self._accepted_at = 0.0
        self._first_token_at = 0.0
        self._encoder_preprocess_s = 0.0
        self._encode_s = 0.0
        self._unscheduled_s = 0.0
        self._waited_s = 0.0  # Before the first token and outside the request's own steps.
        self._prefill_s = 0.0
        self._decode_s = 0.0
        self._counted_until = 0.0  # The end of the last pass through the engine.

    def accept(self, usage: Usage) -> None:
        """The prompt is known to be good, and has been counted."""
        self._accepted_at = time.perf_counter()
        self._tracer.stage("preprocess", self._arrived_at, self._accepted_at)
        self.update(usage)

    def update(self, usage: Usage) -> None:
        self._metrics.count(self.usage, usage)
        self.usage = usage

    def add_token_gap(self, gap_s: float) -> None:
        if gap_s:
            self._metrics.inter_token.observe(gap_s)

    def add_drafts(self, by_source: Mapping[str, DraftCounts]) -> None:
        for source, counts in by_source.items():
            self._metrics.count_drafts(source, counts)

    def add_encoder_time(self, preprocess_s: float, encode_s: float) -> None:
        self._encoder_preprocess_s += preprocess_s
        self._encode_s += encode_s

    def add_sequences(self, choices: Sequence[SequenceTimes], num_preemptions: int) -> None:
        """Adds one pass through the engine, as it ends.

        A transcription makes one for each attempt at a window. Where those overlap, the time counts only once.
        """
        now = time.perf_counter()
        first = choices[0]
        admitted_at = first.admitted_at or now
        first_token_at = first.first_token_at or now
        last_token_at = max(each.last_token_at for each in choices)
        self._num_choices = len(choices)
        self._first_token_at = self._first_token_at or first.first_token_at
        since = max(first.created_at, self._counted_until)
        self._counted_until = now
        until_first_token_s = max(0.0, first_token_at - since)
        prefill_s = min(first.prefill_s, until_first_token_s)
        self._unscheduled_s += max(0.0, admitted_at - since)
        self._waited_s += until_first_token_s - prefill_s
        self._prefill_s += prefill_s
        self._decode_s += max(0.0, last_token_at - max(first_token_at, since))
        self._metrics.preemptions.inc(num_preemptions)
        self._tracer.stage("queue", first.created_at, admitted_at)
        self._tracer.stage("prefill", first.admitted_at, first_token_at, {"compute_ms": first.prefill_s * 1e3})
        self._tracer.stage("decode", first.first_token_at, last_token_at)

    def close(self, outcome: str, timings: Timings | None = None) -> Timings:
        """Ends the record. Only the first outcome counts. `timings` are for a request whose work was timed elsewhere.

        Call it before the last event is sent, so that whoever sees that event also sees the metrics.
        """
        timings = timings or self._timings()
        if not self._is_closed:
            self._is_closed = True
            self._metrics.end(outcome, self.usage, timings, self._num_choices)
            self._metrics.count_for_tenant(self._attempt.tenant, self.usage)
            self._annotate_span(outcome)
            model = self._metrics.served_name
            record = UsageRecord(self._attempt, "llm", model, outcome, self.usage, timings, self._metrics.adapter)
            self._usage_log.write(record)
        return timings

    def _timings(self) -> Timings:
        """`queue_s` is all waiting before the first token that is not for the request's own work."""
        now = time.perf_counter()
        return Timings(
            preprocess_s=(self._accepted_at or now) - self._arrived_at + self._encoder_preprocess_s,
            encode_s=self._encode_s,
            queue_s=max(self._unscheduled_s, self._waited_s - self._encoder_preprocess_s - self._encode_s),
            prefill_s=self._prefill_s,
            decode_s=self._decode_s,
            first_token_s=(self._first_token_at or now) - self._arrived_at,
            total_s=now - self._arrived_at,
        )

    def _annotate_span(self, outcome: str) -> None:
        if (span := trace.get_current_span()).is_recording():
            usage = self.usage
            counts = {"input": usage.prompt_tokens, "output": usage.completion_tokens, "encoder": usage.encoder_tokens}
            span.set_attributes({f"gen_ai.usage.{kind}_tokens": count for kind, count in counts.items()})
            span.set_attributes({"gen_ai.response.model": self._metrics.served_name, "triptych.outcome": outcome})


class PassStats(RequestStats):
    """The record of one pass over live audio. It is timed, but only the item that it serves is counted and logged."""

    def update(self, usage: Usage) -> None:
        self.usage = usage

    def close(self, outcome: str, timings: Timings | None = None) -> Timings:
        return self._timings()
