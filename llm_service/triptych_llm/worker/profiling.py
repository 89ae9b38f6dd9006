"""Records the model's CUDA graphs and measures its steps, before the service takes requests."""

from triptych_llm.worker.cuda_graphs import graph_sizes
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.step_times import StepWork
from triptych_llm.worker.trials import StepShape, run_trial, trial_inputs
from triptych_llm.worker.worker import Worker

_LONG_CONTEXT = 1024
_WIDEST_STEP = 256  # Sequences.
_PREFILL_BUDGET_S = 1.0  # So that a large model on a CPU does not spend minutes here.


def profile(worker: Worker, max_seqs: int, max_batched_tokens: int, max_model_len: int) -> None:
    """Times a few steps of each kind for the capacity forecast. It overwrites the KV cache, which must be unused."""
    if worker.runner.has_graphs:
        record_graphs(worker.runner, max_seqs, max_batched_tokens)

    def record(shape: StepShape, twice: bool) -> float:
        inputs = trial_inputs(worker.runner, shape)
        if twice:  # The first run of a shape may compile, record a graph or touch new memory.
            run_trial(worker.runner, inputs)
        seconds = run_trial(worker.runner, inputs)
        worker.step_times.record(StepWork.of(inputs, worker.tables), seconds)
        return seconds

    context = min(_LONG_CONTEXT, max_model_len // 2)
    wide = min(max(1, max_seqs // 2), _WIDEST_STEP)
    for shape in (StepShape(1, 1), StepShape(1, 1, context), StepShape(min(wide, 8), 1, context)):
        record(shape, twice=True)
    token_s = record(StepShape(wide, 1), twice=True) / wide
    chunk = max(1, min(max_batched_tokens // 2, context, max(16, int(_PREFILL_BUDGET_S / token_s))))
    on_gpu = worker.runner.decoder.kernels.device.type != "cpu"
    record(StepShape(1, chunk), twice=on_gpu)
    record(StepShape(1, chunk, context), twice=on_gpu)
    if worker.runner.decoder.cache_spec.cross_layers:
        record(StepShape(1, 1, num_new_embeddings=chunk), twice=True)


def record_graphs(runner: ModelRunner, max_seqs: int, max_batched_tokens: int) -> None:
    """So that no request waits for a graph, or for its kernels. The largest is first, and the rest reuse its memory."""
    decoder = runner.decoder
    for size in graph_sizes(decoder.cache_spec, max_seqs, max_batched_tokens):
        for adapter in sorted({0, min(decoder.adapters.numbers, default=0)}):
            run_trial(runner, trial_inputs(runner, StepShape(size, 1, adapter=adapter)))
