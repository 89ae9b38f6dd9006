"""The worker: it runs a step on the device, and returns tokens."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from triptych_common.errors import RequestError
from triptych_llm.layers.cache_size import TableShape
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner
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
from triptych_llm.worker.sampler import SamplerConfig, SamplerState, sample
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


class Worker:
    """Runs the model and the sampler. It knows sequences by id, and nothing of the scheduler, requests or text."""

    def __init__(self, runner: ModelRunner, tables: Sequence[TableShape] = ()) -> None:
        """`tables` are the cache's, by which it judges how much work a step is."""
        self.runner = runner
        self.tables = tables
        self.step_times = StepTimes()
        self.shared_step_times = StepTimes()  # Of the steps during which an encoder worked on the same cores.
        self.on_launch: Callable[[], None] = lambda: None  # A GPU then has the step, and has not been waited for.
        self._sequences: dict[int, _WorkerSequence] = {}
        self._suspects: dict[int, int] = {}  # Those that were lost in a failed step, each with the end of its chunk.
        self._alignments: dict[int, Alignment] = {}  # Of those that ask for one.
        self._shares_cores = False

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
        del self._sequences[sequence_id]
        self._suspects.pop(sequence_id, None)
        self._alignments.pop(sequence_id, None)

    def share_cores(self, sharing: bool) -> None:
        """Says whether an encoder is at work on the same CPU cores."""
        if sharing != self._shares_cores:
            self._shares_cores = sharing
            self.runner.share_cores(sharing)

    def execute(self, scheduled: SchedulerOutput) -> WorkerOutput:
        """Computes the chunks, and samples and scores for those that need it.

        A sequence's failure is returned. It raises only if no step can run any more, as after a fatal device error.
        """
        if scheduled.block_copies:
            self.runner.copy_blocks(scheduled.block_copies)
        if not (self._suspects or self._alignments):
            return self._execute(scheduled.chunks)
        alone = [chunk for chunk in scheduled.chunks if self._is_suspect(chunk) or self._aligns(chunk)]
        together = [chunk for chunk in scheduled.chunks if chunk not in alone]
        return _merged([self._execute(together), *(self._execute([chunk]) for chunk in alone)])

    def _is_suspect(self, chunk: SequenceChunk) -> bool:
        return chunk.start < self._suspects.get(chunk.sequence_id, 0)

    def _aligns(self, chunk: SequenceChunk) -> bool:
        return chunk.needs_logits and chunk.sequence_id in self._alignments

    def _execute(self, chunks: Sequence[SequenceChunk]) -> WorkerOutput:
        """If a step fails, as for lack of memory, each chunk gets a try of its own, so that only the cause ends."""
        if not chunks:
            return WorkerOutput({}, {})
        started = time.perf_counter()
        inputs = [self._input(chunk) for chunk in chunks]
        try:
            if self._aligns(chunks[0]):
                output = self._align(inputs[0])
            elif any(chunk.to_score for chunk in chunks):
                output = self._score_and_sample(chunks, inputs)
            else:
                output = WorkerOutput(self._sample(chunks, self.runner.execute(inputs)), {})
        except Exception:
            logger.exception("a step of %d sequences failed", len(chunks))
        else:
            times = self.shared_step_times if self._shares_cores else self.step_times
            times.record(StepWork.of(inputs, self.tables), time.perf_counter() - started)
            return output
        if len(chunks) > 1 or chunks[0].draft:  # Outside the handler, whose traceback holds the step's tensors.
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
        return ChunkInput(chunk, sequence.layout, sequence.media)

    def _align(self, each: ChunkInput) -> WorkerOutput:
        """Nothing is sampled: the sequence ends by repeating its last token."""
        sequence_id = each.chunk.sequence_id
        scores = self.runner.align(each, self._alignments[sequence_id]).cpu().numpy()
        end = SampledToken(each.chunk.token_ids[-1], is_final=True)
        return WorkerOutput({sequence_id: [end]}, {}, aligned={sequence_id: scores})

    def _score_and_sample(self, chunks: Sequence[SequenceChunk], inputs: Sequence[ChunkInput]) -> WorkerOutput:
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
        return WorkerOutput(self._sample(chunks, self.runner.last_logits(inputs, hidden)) | failed, scored)

    def _sample(self, chunks: Sequence[SequenceChunk], logits: Tensor) -> _Sampled:
        self.on_launch()
        output: _Sampled = {chunk.sequence_id: () for chunk in chunks}
        due = [chunk for chunk in chunks if chunk.needs_logits]
        states = [self._sequences[chunk.sequence_id].sampler for chunk in due]
        if len(logits) == len(due):
            results = [[result] for result in sample(logits, states)]
        else:
            results = verify(logits, states, [chunk.draft for chunk in due])
        for chunk, own in zip(due, results, strict=True):
            output[chunk.sequence_id] = own
            self._sequences[chunk.sequence_id].media.clear()
        return output


def _merged(outputs: Sequence[WorkerOutput]) -> WorkerOutput:
    return WorkerOutput(
        sampled={sequence_id: result for each in outputs for sequence_id, result in each.sampled.items()},
        scored={sequence_id: scores for each in outputs for sequence_id, scores in each.scored.items()},
        lost=[sequence_id for each in outputs for sequence_id in each.lost],
        aligned={sequence_id: scores for each in outputs for sequence_id, scores in each.aligned.items()},
    )
