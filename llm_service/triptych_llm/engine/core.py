"""The engine: choose, run, record. It has no threads and does no I/O."""

import logging
import time
from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from triptych_common.errors import RequestError
from triptych_llm.engine.detokenizer import Answer
from triptych_llm.inputs.layout import Layout
from triptych_llm.request import SamplingParams
from triptych_llm.scheduler.encoder_inputs import RowRange
from triptych_llm.scheduler.scheduler import Scheduler, Step
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.serving.capacity.step_times import StepTimes, Work
from triptych_llm.worker.model_runner import ModelRunner, Piece, Rows
from triptych_llm.worker.sampler import SamplerState, Score, sample

logger = logging.getLogger(__name__)

_TOWER_BACKLOG = 2


@dataclass(eq=False)
class Job:
    """One answer in the making. The engine owns it from `add` until its last event."""

    sequence: Sequence
    sampler: SamplerState
    answer: Answer
    layout: Layout = field(default_factory=Layout)
    rows: list[Rows] = field(default_factory=list)  # Kept until the whole prompt has been computed.
    choice: int = 0
    forks: abc.Sequence["Job"] = ()  # The other choices. The engine adds them once it has computed this one's prompt.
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
    gap_s: float  # Since the token before, or zero.
    choice: int
    scores: abc.Sequence[Score]


Event = RowsWanted | Token | RequestError
Events = list[tuple[Job, Event]]


class Engine:
    def __init__(self, scheduler: Scheduler, runner: ModelRunner, encoder_is_local: bool = False) -> None:
        self.scheduler, self.encoder_is_local, self.step_times = scheduler, encoder_is_local, StepTimes()
        self._runner = runner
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
        return self._advance({self._jobs[sequence]: count for sequence, count in step.work.items()})

    def starves_tower(self, step: Step) -> bool:
        """Whether such small steps take cores from a queue of tiles, whose requests would soon fill them."""
        return (
            self.encoder_is_local
            and all(count == 1 and sequence.rows.items for sequence, count in step.work.items())
            and sum(bool(sequence.rows.awaited) for sequence in self._jobs) >= _TOWER_BACKLOG
        )

    def probe(self, sequences: int, tokens: int, context: int) -> None:
        """Times a step of that shape in spare blocks, if there are enough."""
        pool, length = self.scheduler.pool, -(-(context + tokens) // self.scheduler.limits.block_size)
        if sequences * length <= pool.free:
            blocks = pool.take((), sequences * length)
            try:
                self._runner.clear(blocks)
                pieces = [Piece(context, [0] * tokens, blocks[i::sequences], (), True) for i in range(sequences)]
                for _ in range(2 if tokens == 1 else 1):
                    started = time.perf_counter()
                    sample(
                        self._runner.execute(pieces),
                        [SamplerState(SamplingParams(0), ())] * sequences,
                        [()] * sequences,
                    )
                self.step_times.record(Work.of(pieces, 1), time.perf_counter() - started)
            finally:
                pool.release(blocks)

    def _advance(self, work: abc.Mapping[Job, int]) -> Events:
        """If the decoder fails, as for lack of memory, each job gets a try of its own, so that only the cause ends."""
        started, logits = time.perf_counter(), None
        pieces = {job: _piece(job, count) for job, count in work.items()}
        due = [job for job, piece in pieces.items() if piece.needs_logits]
        sharing = self.encoder_is_local and any(sequence.rows.awaited for sequence in self._jobs)
        try:
            logits = self._runner.execute(list(pieces.values()), sharing)
            tokens = sample(logits, [job.sampler for job in due], [job.answer.banned for job in due])
            events = self._record(work, dict(zip(due, tokens, strict=True)), started)
        except Exception:
            logger.exception("a step of %d sequences failed", len(work))
        else:
            if not sharing:
                self.step_times.record(Work.of(pieces.values(), self._runner.packing), time.perf_counter() - started)
            return events
        if logits is None and len(work) > 1:
            return [event for job, count in work.items() for event in self._advance({job: count})]
        for job in work:
            self.remove(job)
        return [(job, RequestError("The decoder failed; the LLM service's log has the cause.")) for job in work]

    def _record(self, work: abc.Mapping[Job, int], tokens: abc.Mapping[Job, int], started: float) -> Events:
        now = time.perf_counter()
        for job, count in work.items():
            self.scheduler.record(job.sequence, count)
            if not job.first_token_at:
                job.prefill_s += now - started
        return [(job, self._append(job, token, now)) for job, token in tokens.items()]

    def _append(self, job: Job, token: int, now: float) -> Token:
        if job.forks and not job.first_token_at:
            self._fork(job)
        if job.rows:
            job.rows.clear()
            job.sequence.rows.forget()
        job.sequence.tokens.append(token)
        gap_s = now - (job.last_token_at or now)
        job.first_token_at, job.last_token_at = job.first_token_at or now, now
        text = job.answer.add(token, job.sampler.completed)
        if job.answer.finish_reason:
            self.remove(job)
        return Token(token, text, job.answer.finish_reason is not None, gap_s, job.choice, job.sampler.scores)

    def _fork(self, job: Job) -> None:
        """The forks find the prompt's full blocks in the cache. Each computes the last one, with this job's rows."""
        last_block = job.sequence.prompt_len - self.scheduler.limits.block_size
        rows = [each for each in job.rows if each.places[-1] >= last_block and not job.layout.cross_len]
        for fork in job.forks:
            fork.rows += rows
            fork.sequence.follow(job.sequence, (place for each in rows for place in each.places))
            self.add(fork)


def _piece(job: Job, count: int) -> Piece:
    sequence = job.sequence
    start, end = sequence.computed, sequence.computed + count
    return Piece(start, sequence.tokens[start:end], sequence.blocks, job.rows, end == len(sequence.tokens), job.layout)
