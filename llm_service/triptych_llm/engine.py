"""The engine: choose, run, record. It has no threads and does no I/O."""

import logging
import time
from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from triptych_common.errors import RequestError
from triptych_llm.answer import Answer
from triptych_llm.execution.runner import Piece, Rows, Runner
from triptych_llm.execution.sampler import SamplerState, sample
from triptych_llm.prompt.layout import Layout
from triptych_llm.scheduling.media import RowRange
from triptych_llm.scheduling.scheduler import Scheduler, Step
from triptych_llm.scheduling.sequence import Sequence

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """One answer in the making. The engine owns it from `add` until its last event."""

    sequence: Sequence
    sampler: SamplerState
    answer: Answer
    layout: Layout = field(default_factory=Layout)
    rows: list[Rows] = field(default_factory=list)  # Kept until the whole prompt has been computed.
    created_at: float = field(default_factory=time.perf_counter)
    admitted_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    prefill_s: float = 0.0


class RowsWanted(NamedTuple):
    ranges: list[RowRange]


class Token(NamedTuple):
    id: int
    text: str
    last: bool


Event = RowsWanted | Token | RequestError
Events = list[tuple[Job, Event]]


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, encoder_is_local: bool = False) -> None:
        self.scheduler = scheduler
        self._runner, self._encoder_is_local = runner, encoder_is_local
        self._jobs: dict[Sequence, Job] = {}

    def add(self, job: Job) -> None:
        self._jobs[job.sequence] = job
        self.scheduler.add(job.sequence)

    def remove(self, job: Job) -> None:
        """Does nothing for a job that has ended."""
        if self._jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)
            job.rows.clear()

    def deliver(self, job: Job, item: int, start: int, embeddings: Tensor) -> None:
        """Hands over rows that the job asked for. Those of an ended job are dropped."""
        if job.sequence in self._jobs:
            ledger, end = job.sequence.rows, start + len(embeddings)
            job.rows.append(Rows(ledger.items[item].places[start:end], embeddings))
            ledger.arrive(RowRange(item, start, end))

    def choose(self) -> tuple[Step, Events]:
        """The next step, and the requests for rows, which should go out before it runs."""
        step, now = self.scheduler.schedule(), time.perf_counter()
        for sequence in (*step.work, *step.row_requests):
            job = self._jobs[sequence]
            job.admitted_at = job.admitted_at or now
        return step, [(self._jobs[sequence], RowsWanted(ranges)) for sequence, ranges in step.row_requests.items()]

    def run(self, step: Step) -> Events:
        """A failure, such as running out of memory, ends the jobs in this step and no others."""
        work = {self._jobs[sequence]: count for sequence, count in step.work.items()}
        try:
            return self._advance(work)
        except Exception:
            logger.exception("a step of %d sequences failed", len(work))
            for job in work:
                self.remove(job)
            return [(job, RequestError("The decoder failed; the LLM service's log has the cause.")) for job in work]

    def _advance(self, work: abc.Mapping[Job, int]) -> Events:
        started = time.perf_counter()
        pieces = {job: _piece(job, count) for job, count in work.items()}
        due = [job for job, piece in pieces.items() if piece.needs_logits]
        sharing = self._encoder_is_local and any(sequence.rows.awaited for sequence in self._jobs)
        logits = self._runner.run(list(pieces.values()), sharing)
        tokens = sample(logits, [job.sampler for job in due], [job.answer.banned for job in due])
        now = time.perf_counter()
        for job, count in work.items():
            self.scheduler.record(job.sequence, count)
            if not job.first_token_at:
                job.prefill_s += now - started
        return [(job, self._append(job, token, now)) for job, token in zip(due, tokens, strict=True)]

    def _append(self, job: Job, token: int, now: float) -> Token:
        if job.rows:
            job.rows.clear()
            job.sequence.rows.forget()
        job.sequence.tokens.append(token)
        job.first_token_at, job.last_token_at = job.first_token_at or now, now
        text = job.answer.add(token)
        if job.answer.finish_reason:
            self.remove(job)
        return Token(token, text, last=job.answer.finish_reason is not None)


def _piece(job: Job, count: int) -> Piece:
    sequence = job.sequence
    start, end = sequence.computed, sequence.computed + count
    return Piece(start, sequence.tokens[start:end], sequence.blocks, job.rows, end == len(sequence.tokens), job.layout)
