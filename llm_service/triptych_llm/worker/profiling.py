"""Trial steps, which run before the service takes requests. They compile the kernels and measure the model."""

import time
from typing import NamedTuple

import torch

from triptych_llm.request import SamplingParams
from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner
from triptych_llm.worker.protocol import SequenceChunk
from triptych_llm.worker.sampler import SamplerConfig, SamplerState, sample
from triptych_llm.worker.step_times import StepWork
from triptych_llm.worker.worker import Worker

_LONG_CONTEXT = 1024
_PREFILL_BUDGET_S = 1.0  # So that a large model on a CPU does not spend minutes here.
_GREEDY = SamplingParams(temperature=0)


class StepShape(NamedTuple):
    """A step of equal sequences."""

    num_sequences: int
    num_new_tokens: int
    num_cached_tokens: int = 0
    num_new_embeddings: int = 0  # For cross-attention, before a sequence's first token.


def warm_up(runner: ModelRunner) -> None:
    """Runs the smallest step that meets every kernel, so that they are compiled."""
    cross_attends = bool(runner.decoder.cache_spec.cross_layers)
    run_trial(runner, trial_inputs(runner, StepShape(1, 1, num_new_embeddings=int(cross_attends))))


def profile(worker: Worker, max_seqs: int, max_batched_tokens: int, max_model_len: int) -> None:
    """Times a few steps of each kind for the capacity forecast. It overwrites the KV cache, which must be unused."""

    def record(shape: StepShape, twice: bool) -> float:
        inputs = trial_inputs(worker.runner, shape)
        if twice:  # The first run of a shape may compile, record a graph or touch new memory.
            run_trial(worker.runner, inputs)
        seconds = run_trial(worker.runner, inputs)
        worker.step_times.record(StepWork.of(inputs), seconds)
        return seconds

    context = min(_LONG_CONTEXT, max_model_len // 2)
    wide = max(1, max_seqs // 2)
    for shape in (StepShape(1, 1), StepShape(1, 1, context), StepShape(min(wide, 8), 1, context)):
        record(shape, twice=True)
    token_s = record(StepShape(wide, 1), twice=True) / wide
    chunk = max(1, min(max_batched_tokens // 2, context, max(16, int(_PREFILL_BUDGET_S / token_s))))
    on_gpu = worker.runner.decoder.kernels.device.type != "cpu"
    record(StepShape(1, chunk), twice=on_gpu)
    record(StepShape(1, chunk, context), twice=on_gpu)
    if worker.runner.decoder.cache_spec.cross_layers:
        record(StepShape(1, 1, num_new_embeddings=chunk), twice=True)


def trial_inputs(runner: ModelRunner, shape: StepShape) -> list[ChunkInput]:
    """Sequences of zeros in blocks that it clears. Where the cache is too small, they share blocks."""
    layout = _trial_layout(runner, max(1, shape.num_new_embeddings))
    end = layout.cross_len + shape.num_cached_tokens + shape.num_new_tokens
    start = 0 if shape.num_new_embeddings else end - shape.num_new_tokens
    media = []
    if shape.num_new_embeddings:
        media.append(
            MediaEmbeddings(range(layout.cross_len), torch.zeros(layout.cross_len, runner.decoder.hidden_size))
        )
    num_blocks = -(-(end - layout.cross_len + layout.cross_slots) // runner.block_size)
    runner.kv_cache.clear(range(min(shape.num_sequences * num_blocks, runner.total_blocks)))
    inputs = []
    for number in range(shape.num_sequences):
        block_table = [block % runner.total_blocks for block in range(number * num_blocks, (number + 1) * num_blocks)]
        inputs.append(ChunkInput(SequenceChunk(number, start, [0] * (end - start), block_table, True), layout, media))
    return inputs


def run_trial(runner: ModelRunner, inputs: list[ChunkInput], params: SamplingParams = _GREEDY) -> float:
    """Runs one step with its sampling, and gives its seconds."""
    states = [SamplerState(SamplerConfig(params)) for _ in inputs]
    started = time.perf_counter()
    sample(runner.execute(inputs), states)
    return time.perf_counter() - started


def _trial_layout(runner: ModelRunner, num_embeddings: int) -> Layout:
    """If the model cross-attends, every token sees this many embeddings."""
    spec = runner.decoder.cache_spec
    if not spec.cross_layers:
        return Layout()
    views = [CrossView(0, range(num_embeddings))]
    return Layout.for_cross_attention(num_embeddings, runner.block_size, spec.cross_packing, views)
