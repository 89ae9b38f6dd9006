"""The worker: it runs a step on the device, and returns tokens."""

import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from triptych_common.errors import RequestError
from triptych_kernels.sampling.rows import take_rows
from triptych_llm.layers.cache_size import TableShape
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner
from triptych_llm.worker.pending_tokens import PendingToken
from triptych_llm.worker.prompt_scorer import score_tokens
from triptych_llm.worker.protocol import (
    Alignment,
    SampledToken,
    SampleResult,
    SchedulerOutput,
    ScoredToken,
    SequenceChunk,
    WorkerOutput,
)
from triptych_llm.worker.sampler import Draw, Sampler, SamplerConfig, SamplerState
from triptych_llm.worker.step_times import StepTimes, StepWork
from triptych_llm.worker.trials import run_smallest_step
from triptych_llm.worker.verification import verify

logger = logging.getLogger(__name__)

_Sampled = dict[int, Sequence[SampleResult]]


@dataclass
class _WorkerSequence:
    layout: Layout
    sampler: SamplerState
    media: list[MediaEmbeddings] = field(default_factory=list)
    pending: PendingToken | None = None  # From the last deferred step that sampled for it.


@dataclass
class _Launch:
    """A step between `launch` and `sample`."""

    scheduled: SchedulerOutput
    started: float
    inputs: Sequence[ChunkInput]
    logits: Tensor | None = None  # Of the inputs, if the model has them.
    has_failed: bool = False


class _Deferred(NamedTuple):
    """A step between `sample` and `collect`."""

    inputs: Sequence[ChunkInput]
    started: float
    draw: Draw


class Worker:
    """Runs the model and the sampler. It knows sequences by id, and nothing of the scheduler, requests or text.

    A step is `launch` and then `sample`. If that defers its results, they come from `collect`, between the next
    step's `launch` and `sample`. So a card has its next forward pass queued whenever the host waits for it, and the
    sampler always knows all earlier tokens.

    A sequence's failure is returned. These raise only if no step can run any more, as after a fatal device error.
    """

    def __init__(self, runner: ModelRunner, tables: Sequence[TableShape] = ()) -> None:
        """`tables` are the cache's, by which it judges how much work a step is."""
        self.runner = runner
        self.tables = tables
        self.step_times = StepTimes()
        self.shared_step_times = StepTimes()  # Of the steps during which an encoder worked on the same cores.
        self._sampler = Sampler(runner.decoder.kernels)
        self._sequences: dict[int, _WorkerSequence] = {}
        self._suspects: dict[int, int] = {}  # Those that were lost in a failed step, each with the end of its chunk.
        self._alignments: dict[int, Alignment] = {}  # Of those that ask for one.
        self._shares_cores = False
        self._launch: _Launch | None = None
        self._deferred: _Deferred | None = None
        self._last_step_ended = 0.0

    def add_sequence(
        self, sequence_id: int, layout: Layout, sampler: SamplerConfig, alignment: Alignment | None = None
    ) -> None:
        """With an `alignment`, all of the sequence's real tokens must come in one chunk, which ends it."""
        self._sequences[sequence_id] = _WorkerSequence(layout, SamplerState(sampler))
        if alignment:
            self._alignments[sequence_id] = alignment

    def add_embeddings(self, sequence_id: int, embeddings: MediaEmbeddings) -> None:
        """They are kept until the sequence's next token is sampled, when all of them are in the KV cache."""
        self._sequences[sequence_id].media.append(embeddings)

    def remove_sequence(self, sequence_id: int) -> None:
        """It gets no results from the steps that are under way."""
        del self._sequences[sequence_id]
        self._suspects.pop(sequence_id, None)
        self._alignments.pop(sequence_id, None)

    def share_cores(self, sharing: bool) -> None:
        """Says whether an encoder is at work on the same CPU cores."""
        if sharing != self._shares_cores:
            self._shares_cores = sharing
            self.runner.share_cores(sharing)

    def launch(self, scheduled: SchedulerOutput) -> None:
        """Gives the step to the model. One that aligns, scores or has a suspect is left for `sample` to compute."""
        if scheduled.block_copies:
            self.runner.copy_blocks(scheduled.block_copies)
        chunks = scheduled.chunks
        launch = self._launch = _Launch(scheduled, time.perf_counter(), [self._input(chunk) for chunk in chunks])
        if not chunks or self._that_run_alone(chunks) or any(chunk.to_score for chunk in chunks):
            return
        try:
            launch.logits = self.runner.execute(launch.inputs)
        except Exception:
            logger.exception("a step of %d sequences failed", len(chunks))
            launch.has_failed = True

    def sample(self) -> WorkerOutput | None:
        """Finishes the launched step. None means that its results are deferred."""
        assert self._launch
        launch = self._launch
        self._launch = None
        inputs = [each for each in launch.inputs if each.chunk.sequence_id in self._sequences]
        chunks = [each.chunk for each in inputs]
        if chunks and launch.logits is not None:
            try:
                launch.logits = _rows_of(inputs, launch.inputs, launch.logits)
                return self._sample_launched(launch, inputs, launch.logits)
            except Exception:
                logger.exception("a step of %d sequences failed", len(chunks))
            launch.logits = None
            launch.has_failed = True
        if launch.has_failed:
            return self._recover(chunks, was_alone=len(launch.inputs) == 1)
        alone = self._that_run_alone(chunks)
        together = [chunk for chunk in chunks if chunk not in alone]
        return _merged([self._execute(together), *(self._execute([chunk]) for chunk in alone)])

    def collect(self) -> WorkerOutput:
        """Waits for the results of the deferred step."""
        assert self._deferred
        inputs, started, draw = self._deferred
        self._deferred = None
        sampled = _by_sequence(inputs, [[result] for result in draw.collect()])
        self._record(inputs, started)
        return WorkerOutput(sampled, {})

    def _sample_launched(self, launch: _Launch, inputs: Sequence[ChunkInput], logits: Tensor) -> WorkerOutput | None:
        if not launch.scheduled.defers:
            output = WorkerOutput(self._sample(inputs, logits), {})
            self._record(inputs, launch.started)
            return output
        due = self._due(inputs)
        draw = self._sampler.launch(logits, [sequence.sampler for sequence in due])
        for row, sequence in enumerate(due):
            sequence.pending = PendingToken(draw.token_ids, row)
            sequence.media.clear()
        self._deferred = _Deferred(inputs, launch.started, draw)
        return None

    def _that_run_alone(self, chunks: Sequence[SequenceChunk]) -> list[SequenceChunk]:
        if not (self._suspects or self._alignments):
            return []
        return [chunk for chunk in chunks if self._is_suspect(chunk) or self._aligns(chunk)]

    def _is_suspect(self, chunk: SequenceChunk) -> bool:
        return chunk.start < self._suspects.get(chunk.sequence_id, 0)

    def _aligns(self, chunk: SequenceChunk) -> bool:
        return chunk.needs_logits and chunk.sequence_id in self._alignments

    def _execute(self, chunks: Sequence[SequenceChunk]) -> WorkerOutput:
        """Computes a step from start to end."""
        if not chunks:
            return WorkerOutput({}, {})
        started = time.perf_counter()
        inputs = [self._input(chunk) for chunk in chunks]
        try:
            if self._aligns(chunks[0]):
                output = self._align(inputs[0])
            elif any(chunk.to_score for chunk in chunks):
                output = self._score_and_sample(inputs)
            else:
                output = WorkerOutput(self._sample(inputs, self.runner.execute(inputs)), {})
        except Exception:
            logger.exception("a step of %d sequences failed", len(chunks))
        else:
            self._record(inputs, started)
            return output
        return self._recover(chunks, was_alone=len(chunks) == 1)

    def _recover(self, chunks: Sequence[SequenceChunk], was_alone: bool) -> WorkerOutput:
        """After a step has failed, as for lack of memory, each chunk gets a try of its own, so only the cause ends.

        Call it outside the handler, whose traceback holds the step's tensors.
        """
        if not (was_alone and chunks) or chunks[0].draft:
            return _merged([self._retry(chunk) for chunk in chunks])
        # If even this fails, the sequence was not the cause. Its last block is its own, and it needs that no more.
        run_smallest_step(self.runner, chunks[0].block_table[-1])
        error = RequestError("The decoder failed; the LLM service's log has the cause.")
        return WorkerOutput({chunks[0].sequence_id: [error]}, {})

    def _retry(self, chunk: SequenceChunk) -> WorkerOutput:
        """A state that may be half updated must be recomputed. Its sequence then runs alone, until past this chunk."""
        if chunk.is_repeatable:
            return self._execute([chunk.without_draft()])
        self._suspects[chunk.sequence_id] = chunk.end
        return WorkerOutput({}, {}, lost=[chunk.sequence_id])

    def _input(self, chunk: SequenceChunk) -> ChunkInput:
        sequence = self._sequences[chunk.sequence_id]
        return ChunkInput(chunk, sequence.layout, sequence.media, sequence.pending if chunk.has_pending_token else None)

    def _record(self, inputs: Sequence[ChunkInput], started: float) -> None:
        """A step's time begins only when the one before has ended."""
        now = time.perf_counter()
        times = self.shared_step_times if self._shares_cores else self.step_times
        times.record(StepWork.of(inputs, self.tables), now - max(started, self._last_step_ended))
        self._last_step_ended = now

    def _align(self, each: ChunkInput) -> WorkerOutput:
        """Nothing is sampled: the sequence ends by repeating its last token."""
        sequence_id = each.chunk.sequence_id
        scores = self.runner.align(each, self._alignments[sequence_id]).cpu().numpy()
        end = SampledToken(each.chunk.token_ids[-1], is_final=True)
        return WorkerOutput({sequence_id: [end]}, {}, aligned={sequence_id: scores})

    def _score_and_sample(self, inputs: Sequence[ChunkInput]) -> WorkerOutput:
        """Sampling comes last, since it is the one thing that a second try could not repeat."""
        hidden = self.runner.hidden_states(inputs)
        scored: dict[int, Sequence[ScoredToken]] = {}
        failed: _Sampled = {}
        for chunk, rows in self.runner.scoring_rows(inputs, hidden):
            num_top = self._sequences[chunk.sequence_id].sampler.config.top_prompt_logprobs
            logits_of = functools.partial(self.runner.logits, adapters=[chunk.adapter])
            result = score_tokens(logits_of, rows, [each.token_id for each in chunk.to_score], num_top)
            if isinstance(result, RequestError):
                failed[chunk.sequence_id] = [result]
            else:
                scored[chunk.sequence_id] = result
        return WorkerOutput(self._sample(inputs, self.runner.last_logits(inputs, hidden)) | failed, scored)

    def _sample(self, inputs: Sequence[ChunkInput], logits: Tensor) -> _Sampled:
        due = self._due(inputs)
        states = [sequence.sampler for sequence in due]
        if len(logits) == len(due):
            results = [[result] for result in self._sampler.launch(logits, states).collect()]
        else:
            drafts = [each.chunk.draft for each in inputs if each.chunk.needs_logits]
            results = verify(self._sampler, logits, states, drafts)
        for sequence in due:
            sequence.media.clear()
        return _by_sequence(inputs, results)

    def _due(self, inputs: Sequence[ChunkInput]) -> list[_WorkerSequence]:
        """Those that are sampled for."""
        return [self._sequences[each.chunk.sequence_id] for each in inputs if each.chunk.needs_logits]


def _rows_of(some: Sequence[ChunkInput], inputs: Sequence[ChunkInput], logits: Tensor) -> Tensor:
    """The logits of some of a step's inputs."""
    if len(some) == len(inputs):
        return logits
    wanted = {each.chunk.sequence_id for each in some}
    owners = [each.chunk.sequence_id for each in inputs for _ in range(each.chunk.num_logits)]
    rows = [row for row, owner in enumerate(owners) if owner in wanted]
    return take_rows(logits, rows) if rows else logits[:0]


def _by_sequence(inputs: Sequence[ChunkInput], results: Sequence[Sequence[SampleResult]]) -> _Sampled:
    """`results` are those of the chunks that need logits."""
    remaining = iter(results)
    return {each.chunk.sequence_id: next(remaining) if each.chunk.needs_logits else () for each in inputs}


def _merged(outputs: Sequence[WorkerOutput]) -> WorkerOutput:
    return WorkerOutput(
        sampled={sequence_id: result for each in outputs for sequence_id, result in each.sampled.items()},
        scored={sequence_id: scores for each in outputs for sequence_id, scores in each.scored.items()},
        lost=[sequence_id for each in outputs for sequence_id in each.lost],
        aligned={sequence_id: scores for each in outputs for sequence_id, scores in each.aligned.items()},
    )
