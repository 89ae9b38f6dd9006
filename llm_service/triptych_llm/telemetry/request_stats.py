"""The running record of one request, from which every report of it is made."""

import dataclasses
import json
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from opentelemetry import trace

from triptych_common.telemetry import tracing
from triptych_common.telemetry.logs import USAGE_LOGGER
from triptych_llm.encoder.client import RangeCost
from triptych_llm.engine.core import Job
from triptych_llm.telemetry.metrics import LlmMetrics
from triptych_llm.usage import Timings, Usage

_usage_log = logging.getLogger(USAGE_LOGGER)


@dataclasses.dataclass
class Account:
    """Times are by time.perf_counter. A transcription adds up one job for each attempt at a window."""

    request_id: str
    call: str
    model: str
    metrics: LlmMetrics
    tracer: tracing.Tracer
    hold_bytes: Callable[[int], None]

    def __post_init__(self) -> None:
        self.usage, self._choices, self._closed = Usage(), 1, False
        self._arrived_at, self._accepted_at = time.perf_counter(), 0.0
        self._first_token_at = self._last_token_at = 0.0
        self._cut_s = self._encode_s = self._unscheduled_s = self._waited_s = self._prefill_s = self._decode_s = 0.0

    def accept(self, usage: Usage) -> None:
        self._accepted_at = time.perf_counter()
        self.tracer.stage("preprocess", self._arrived_at, self._accepted_at)
        self.update(usage)

    def update(self, usage: Usage) -> None:
        self.metrics.count(self.usage, usage)
        self.usage = usage

    def add_range(self, cost: RangeCost) -> None:
        self._cut_s += cost.preprocess_s
        self._encode_s += cost.encode_s

    def add_job(self, job: Job) -> None:
        now, jobs = time.perf_counter(), (job, *job.forks)
        last_token_at, self._choices = max(each.last_token_at for each in jobs), len(jobs)
        self._unscheduled_s += (job.admitted_at or now) - job.created_at
        self._waited_s += (job.first_token_at or now) - job.created_at - job.prefill_s
        self._prefill_s += job.prefill_s
        self._decode_s += last_token_at - job.first_token_at
        self._first_token_at = self._first_token_at or job.first_token_at
        self._last_token_at = max(self._last_token_at, last_token_at)
        self.metrics.preemptions.inc(sum(each.sequence.preemptions for each in jobs))
        self.tracer.stage("queue", job.created_at, job.admitted_at or now)
        self.tracer.stage("prefill", job.admitted_at, job.first_token_at or now, {"compute_ms": job.prefill_s * 1e3})
        self.tracer.stage("decode", job.first_token_at, last_token_at)

    def close(self, outcome: str) -> Timings:
        """Only the first outcome counts. Call it before the last event, so that whoever sees that sees the metrics."""
        timings = self._timings()
        if not self._closed:
            self._closed = True
            self.metrics.end(outcome, self.usage, timings, self._choices)
            self._report(outcome, timings)
        return timings

    def _timings(self) -> Timings:
        """The queue is all waiting before the first token that is not for the request's own work."""
        now = time.perf_counter()
        return Timings(
            preprocess_s=(self._accepted_at or now) - self._arrived_at + self._cut_s,
            encode_s=self._encode_s,
            queue_s=max(self._unscheduled_s, self._waited_s - self._cut_s - self._encode_s),
            prefill_s=self._prefill_s,
            decode_s=self._decode_s,
            first_token_s=(self._first_token_at or now) - self._arrived_at,
            total_s=now - self._arrived_at,
        )

    def _report(self, outcome: str, timings: Timings) -> None:
        usage = self.usage
        if (span := trace.get_current_span()).is_recording():
            counts = {"input": usage.prompt_tokens, "output": usage.completion_tokens, "encoder": usage.encoder_tokens}
            span.set_attributes({f"gen_ai.usage.{kind}_tokens": count for kind, count in counts.items()})
            span.set_attributes({"gen_ai.response.model": self.model, "triptych.outcome": outcome})
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": self.request_id,
            "trace_id": tracing.trace_id(),
            "model": self.model,
            "call": self.call,
            "outcome": outcome,
            "usage": usage.as_dict(),
            "timings": {name: round(ms, 3) for name, ms in timings.as_ms().items()},
        }
        _usage_log.info("%s", json.dumps(line))
