"""The engine's core: schedule, launch, sample, update. It has no threads and does no I/O."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from triptych_common.errors import RequestError
from triptych_llm.engine.sequence_state import SequenceState, TokenOutput
from triptych_llm.scheduler.encoder_inputs import EncoderRequest
from triptych_llm.scheduler.scheduler import Scheduler
from triptych_llm.worker.model_runner import MediaEmbeddings
from triptych_llm.worker.protocol import SampledToken, SampleResult, SchedulerOutput, SequenceChunk, WorkerOutput
from triptych_llm.worker.worker import Worker

EngineOutput = TokenOutput | EncoderRequest | RequestError
EngineOutputs = list[tuple[SequenceState, EngineOutput]]


class _Step(NamedTuple):
    chunks: Sequence[SequenceChunk]
    started: float
    is_deferred: bool = False  # Then the scheduler has recorded it ahead of its results.


class EngineCore:
    """Takes sequences through the scheduler and the worker, a step at a time."""

    def __init__(self, scheduler: Scheduler, worker: Worker) -> None:
        self.scheduler = scheduler
        self.worker = worker
        self.sequences: dict[int, SequenceState] = {}  # By id, until they end.
        self.on_launch: Callable[[], None] = lambda: None  # A GPU then has a step, and has not been waited for.
        self._deferred: _Step | None = None
        self._last_step_ended = 0.0

    def step(self, emit: Callable[[EngineOutputs], None], postpones: Callable[[], bool] = lambda: False) -> bool:
        """Runs one step, and says whether there was any work. Encoders get their requests first, to work meanwhile.

        A deferred step's outputs come with the next call, once that has launched its own.
        """
        started = time.perf_counter()
        scheduled = self.scheduler.schedule()
        emit(self._note_admissions(scheduled, started))
        if postpones():
            scheduled = scheduled._replace(chunks=[])
        self.worker.launch(scheduled)
        self.on_launch()
        if earlier := self._deferred:
            self._deferred = None
            emit(list(self._update(earlier, self.worker.collect())))
        if results := self.worker.sample():
            emit(list(self._update(_Step(scheduled.chunks, started), results)))
        else:
            self._defer(_Step(scheduled.chunks, started, is_deferred=True))
        return bool(scheduled.chunks or earlier)

    def add(self, sequence: SequenceState) -> None:
        """Adds a sequence with its forks."""
        for each in sequence.with_forks:
            self.sequences[each.id] = each
            self.worker.add_sequence(each.id, each.layout, each.sampler, each.alignment)
        self.scheduler.add(sequence)

    def abort(self, sequence: SequenceState) -> None:
        """Ends a sequence and its forks, if they have not ended."""
        for each in sequence.with_forks:
            if each.id in self.sequences:
                self._release(each)

    def add_embeddings(self, sequence: SequenceState, item: int, start: int, embeddings: Tensor) -> None:
        """Hands over requested embeddings of a media item, from its `start`th on. An ended sequence drops them."""
        if sequence.id not in self.sequences:
            return
        token_indices = sequence.encoder_inputs.items[item].token_indices[start : start + len(embeddings)]
        receivers = [sequence]
        # Forks find the prompt's full blocks in the prefix cache, but each computes the last block itself.
        last_block = sequence.num_prompt_tokens - self.scheduler.config.cache.block_size
        if token_indices[-1] >= last_block and not (sequence.layout.cross_len or sequence.num_output_tokens):
            receivers += sequence.forks
        for each in receivers:
            each.encoder_inputs.receive(token_indices)
            self.worker.add_embeddings(each.id, MediaEmbeddings(token_indices, embeddings))

    def _note_admissions(self, scheduled: SchedulerOutput, now: float) -> EngineOutputs:
        """Stamps the sequences that have just left the queue, and gives the requests for the encoder."""
        requests = self.scheduler.take_encoder_requests()
        for chunk in scheduled.chunks:
            self.sequences[chunk.sequence_id].times.admit(now)
        for request in requests:
            if (sequence := self.sequences[request.sequence_id]).block_tables:  # Any other asks ahead.
                sequence.times.admit(now)
        return [(self.sequences[request.sequence_id], request) for request in requests]

    def _defer(self, step: _Step) -> None:
        """Records the step as if it had run, so that the next can be scheduled."""
        self._deferred = step
        for sequence, chunk in self._unended(step):
            if chunk.needs_logits:
                sequence.append_pending()
            self.scheduler.update(sequence, chunk)
            if chunk.needs_logits and sequence.ends_with_next_token:
                self.scheduler.remove(sequence)

    def _update(self, step: _Step, results: WorkerOutput) -> Iterator[tuple[SequenceState, EngineOutput]]:
        now = time.perf_counter()
        seconds = now - max(step.started, self._last_step_ended)
        self._last_step_ended = now
        for sequence_id, scores in results.scored.items():
            self.sequences[sequence_id].add_prompt_scores(scores)
        for sequence_id, scores in results.aligned.items():
            self.sequences[sequence_id].alignment_scores = scores
        for sequence, chunk in self._unended(step):
            if sequence.id in results.lost:
                self.scheduler.preempt(sequence)
                continue
            sequence.times.add_step(seconds)
            for output in self._advance(sequence, chunk, results.sampled[sequence.id], now, step.is_deferred):
                yield sequence, output

    def _unended(self, step: _Step) -> list[tuple[SequenceState, SequenceChunk]]:
        """A sequence may end while a step has it: by the results of the step before, or by its caller."""
        return [(each, chunk) for chunk in step.chunks if (each := self.sequences.get(chunk.sequence_id))]

    def _advance(
        self,
        sequence: SequenceState,
        chunk: SequenceChunk,
        results: Sequence[SampleResult],
        now: float,
        is_recorded: bool,
    ) -> Sequence[EngineOutput]:
        """Takes one chunk's results. An error counts only if the tokens before it have not ended the output."""
        tokens = [each for each in results if isinstance(each, SampledToken)]
        errors = [each for each in results if isinstance(each, RequestError)]
        outputs = sequence.add_outputs(tokens, now) if tokens else []
        if not is_recorded and (tokens or not errors):
            self.scheduler.update(sequence, chunk)
        if tokens and sequence.num_output_tokens == len(outputs):
            self._start_forks(sequence)
        if outputs and outputs[-1].finish_reason:
            self._release(sequence)
        elif errors:
            if errors[0].code == RequestError.code:  # After an overflow, even earlier tokens' keys may be NaN.
                self.scheduler.cache.withdraw(sequence, chunk.end if is_recorded else sequence.num_computed_tokens)
            self._release(sequence)
            return [*outputs, *errors]
        return outputs

    def _start_forks(self, parent: SequenceState) -> None:
        for fork in parent.forks:
            fork.copy_block_hashes(parent)
            self.scheduler.add(fork)

    def _release(self, sequence: SequenceState) -> None:
        """The one way out, whether the sequence finished, failed or was cancelled."""
        del self.sequences[sequence.id]
        self.worker.remove_sequence(sequence.id)
        if sequence in self.scheduler:  # A fork may not be there yet, and one whose last token is pending has left.
            self.scheduler.remove(sequence)
