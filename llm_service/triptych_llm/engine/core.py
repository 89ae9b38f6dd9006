"""The engine's core: schedule, execute, update. It has no threads and does no I/O."""

import time
from collections.abc import Callable, Iterator, Sequence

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


class EngineCore:
    """Takes sequences through the scheduler and the worker, a step at a time."""

    def __init__(self, scheduler: Scheduler, worker: Worker) -> None:
        self.scheduler = scheduler
        self.worker = worker
        self.sequences: dict[int, SequenceState] = {}  # By id, until they end.
        self._unstarted_forks: set[SequenceState] = set()  # These are not in the scheduler yet.

    def step(self, emit: Callable[[EngineOutputs], None], postpones: Callable[[], bool] = lambda: False) -> bool:
        """Runs one step, and says whether there was any work. Encoders get their requests first, to work meanwhile."""
        started = time.perf_counter()
        scheduled = self.scheduler.schedule()
        emit(self._note_admissions(scheduled, started))
        if postpones():
            scheduled = scheduled._replace(chunks=[])
        results = self.worker.execute(scheduled)
        emit(list(self._update(scheduled, results, started)))
        return bool(scheduled.chunks)

    def add(self, sequence: SequenceState) -> None:
        """Adds a sequence with its forks."""
        for each in sequence.with_forks:
            self.sequences[each.id] = each
            self.worker.add_sequence(each.id, each.layout, each.sampler, each.alignment)
        self._unstarted_forks.update(sequence.forks)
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
        if token_indices[-1] >= last_block and not sequence.layout.cross_len:
            receivers += (fork for fork in sequence.forks if fork in self._unstarted_forks)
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

    def _update(
        self, scheduled: SchedulerOutput, results: WorkerOutput, started: float
    ) -> Iterator[tuple[SequenceState, EngineOutput]]:
        now = time.perf_counter()
        for sequence_id, scores in results.scored.items():
            self.sequences[sequence_id].add_prompt_scores(scores)
        for sequence_id, scores in results.aligned.items():
            self.sequences[sequence_id].alignment_scores = scores
        for chunk in scheduled.chunks:
            sequence = self.sequences[chunk.sequence_id]
            if sequence.id in results.lost:
                self.scheduler.preempt(sequence)
                continue
            sequence.times.add_step(now - started)
            for output in self._advance(sequence, chunk, results.sampled[sequence.id], now):
                yield sequence, output

    def _advance(
        self, sequence: SequenceState, chunk: SequenceChunk, results: Sequence[SampleResult], now: float
    ) -> Sequence[EngineOutput]:
        """Takes one chunk's results. An error counts only if the tokens before it have not ended the output."""
        tokens = [each for each in results if isinstance(each, SampledToken)]
        errors = [each for each in results if isinstance(each, RequestError)]
        outputs = sequence.add_outputs(tokens, now) if tokens else []
        if tokens or not errors:
            self.scheduler.update(sequence, chunk)
        if tokens and sequence.num_output_tokens == len(outputs):
            self._start_forks(sequence)
        if outputs and outputs[-1].finish_reason:
            self._release(sequence)
        elif errors:
            if errors[0].code == RequestError.code:  # After an overflow, even earlier tokens' keys may be NaN.
                self.scheduler.cache.withdraw(sequence, sequence.num_computed_tokens)
            self._release(sequence)
            return [*outputs, *errors]
        return outputs

    def _start_forks(self, parent: SequenceState) -> None:
        for fork in parent.forks:
            self._unstarted_forks.remove(fork)
            fork.copy_block_hashes(parent)
            self.scheduler.add(fork)

    def _release(self, sequence: SequenceState) -> None:
        """The one way out, whether the sequence finished, failed or was cancelled."""
        del self.sequences[sequence.id]
        self.worker.remove_sequence(sequence.id)
        if sequence in self._unstarted_forks:
            self._unstarted_forks.remove(sequence)
        else:
            self.scheduler.remove(sequence)
