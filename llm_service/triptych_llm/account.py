"""The running record of one request, from which every report of it is made."""

import time
from dataclasses import dataclass, field

from triptych_llm.encoder_client import RangeCost
from triptych_llm.engine import Job
from triptych_llm.usage import Timings, Usage


@dataclass
class Account:
    """Times are by time.perf_counter. A transcription adds up one job for each attempt at a window."""

    request_id: str
    arrived_at: float = field(default_factory=time.perf_counter)
    accepted_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    usage: Usage = field(default_factory=Usage)
    cut_s: float = 0.0
    encode_s: float = 0.0
    queue_s: float = 0.0
    prefill_s: float = 0.0
    decode_s: float = 0.0

    def accept(self, usage: Usage) -> None:
        self.usage, self.accepted_at = usage, time.perf_counter()

    def add_range(self, cost: RangeCost) -> None:
        self.cut_s += cost.preprocess_s
        self.encode_s += cost.encode_s

    def add_job(self, job: Job) -> None:
        self.queue_s += (job.admitted_at or time.perf_counter()) - job.created_at
        self.prefill_s += job.prefill_s
        self.decode_s += job.last_token_at - job.first_token_at
        self.first_token_at = self.first_token_at or job.first_token_at
        self.last_token_at = max(self.last_token_at, job.last_token_at)

    def timings(self) -> Timings:
        ended_at = self.last_token_at or time.perf_counter()
        return Timings(
            preprocess_s=self.accepted_at - self.arrived_at + self.cut_s,
            encode_s=self.encode_s,
            queue_s=self.queue_s,
            prefill_s=self.prefill_s,
            decode_s=self.decode_s,
            first_token_s=(self.first_token_at or ended_at) - self.arrived_at,
            total_s=ended_at - self.arrived_at,
        )
