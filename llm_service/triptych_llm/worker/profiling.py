"""Measures the model's steps before the service takes requests."""

import numpy as np

from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.protocol import DraftCosts
from triptych_llm.worker.sizing import most_logit_rows
from triptych_llm.worker.step_times import StepWork
from triptych_llm.worker.trials import StepShape, run_trial, trial_inputs
from triptych_llm.worker.worker import Worker

_LONG_CONTEXT = 1024
_WIDEST_STEP = 256  # Sequences.
_PREFILL_BUDGET_S = 1.0  # So that a large model on a CPU does not spend minutes here.
_FEW_ROWS = 6
_MANY_CPU_ROWS = 18  # From here on a CPU's time is linear in the rows.
_DRAFT_ROUNDS = 4
_DRAFT_BUDGET_S = 0.5
_DEAREST_ROW = 0.5  # In steps of one token. A row that seems dearer was disturbed.


def profile(worker: Worker, max_seqs: int, max_batched_tokens: int, max_model_len: int) -> None:
    """Times a few steps of each kind for the capacity forecast. It overwrites the KV cache, which must be unused."""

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


def measure_draft_costs(runner: ModelRunner, max_seqs: int, max_batched_tokens: int) -> DraftCosts:
    """Times steps of one, a few and many rows, and takes the fastest of each. It too overwrites the KV cache."""
    on_gpu = runner.decoder.kernels.device.type != "cpu"
    max_rows = most_logit_rows(max_seqs, max_batched_tokens)
    if max_rows == 1:
        return DraftCosts([0.0, 1.0])
    few = min(_FEW_ROWS, max_rows)
    counts = sorted({1, few, max_rows if on_gpu else min(_MANY_CPU_ROWS, max_rows)})
    # On a CPU a row costs the same in any sequence, unless that has recurrent state. A card may have no graph for it.
    plain = [StepShape(count, 1) if on_gpu else _drafting(count) for count in counts]
    fastest_s = _fastest_s(runner, [*plain, _drafting(few)], least_rounds=2 if on_gpu else 1)
    costs = np.maximum.accumulate([fastest_s[shape] / fastest_s[plain[0]] for shape in plain])
    costs = np.minimum(costs, 1 + _DEAREST_ROW * (np.array(counts) - 1))
    rows = np.arange(max_rows + 1)
    last_slope = (costs[-1] - costs[-2]) / (counts[-1] - counts[-2])
    by_rows = np.interp(rows, counts, costs) + last_slope * np.maximum(0, rows - counts[-1])
    surcharge = (fastest_s[_drafting(few)] - fastest_s[plain[1]]) / fastest_s[plain[0]]
    return DraftCosts(by_rows.tolist(), max(0.0, surcharge))


def _drafting(num_rows: int) -> StepShape:
    return StepShape(1, num_rows, num_draft_tokens=num_rows - 1)


def _fastest_s(runner: ModelRunner, shapes: list[StepShape], least_rounds: int) -> dict[StepShape, float]:
    times_s: dict[StepShape, list[float]] = {shape: [] for shape in shapes}
    for done in range(_DRAFT_ROUNDS):
        if done >= least_rounds and sum(map(sum, times_s.values())) > _DRAFT_BUDGET_S:
            break
        for shape, own in times_s.items():
            own.append(run_trial(runner, trial_inputs(runner, shape)))
    return {shape: min(own) for shape, own in times_s.items()}
