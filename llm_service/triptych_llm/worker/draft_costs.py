"""Measures what the rows of drafts cost on this device, before the service takes requests."""

import numpy as np

from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.protocol import DraftCosts
from triptych_llm.worker.sizing import most_logit_rows
from triptych_llm.worker.trials import StepShape, run_trial, trial_inputs

_TILE_ROWS = 6  # A CPU's matmul takes this many at once, so each further group of them begins with a jump in time.
_MOST_ROUNDS = 4
_BUDGET_S = 0.4
_DEAREST_ROW = 0.5  # In steps of one token. A row that seems dearer was disturbed.


def measure_draft_costs(runner: ModelRunner, max_seqs: int, max_batched_tokens: int) -> DraftCosts:
    """It overwrites the KV cache, which must be unused."""
    max_rows = most_logit_rows(max_seqs, max_batched_tokens)
    return _on_cpu(runner, max_rows) if runner.decoder.kernels.device.type == "cpu" else _on_card(runner, max_rows)


def _on_cpu(runner: ModelRunner, max_rows: int) -> DraftCosts:
    """Every later group of rows costs what the second does."""
    counts = [1, _TILE_ROWS, _TILE_ROWS + 1, 2 * _TILE_ROWS]
    by_rows = _interpolated(counts, _fastest_s(runner, list(map(_drafting, counts)), least_rounds=1))
    group_cost = by_rows[-1] - by_rows[_TILE_ROWS]
    while len(by_rows) <= max_rows:
        by_rows.append(by_rows[-_TILE_ROWS] + group_cost)
    return DraftCosts(by_rows[: max_rows + 1])


def _on_card(runner: ModelRunner, max_rows: int) -> DraftCosts:
    """Rows cost what those of plain decodes do. One step with a draft shows what it costs beyond that."""
    counts = [1, 4, max(max_rows, 8)]
    shapes = [*(StepShape(count, 1) for count in counts), _drafting(counts[1])]
    *plain_s, drafting_s = _fastest_s(runner, shapes, least_rounds=2)  # The first may compile or record a graph.
    surcharge = max(0, drafting_s - plain_s[1]) / plain_s[0]
    return DraftCosts(_interpolated(counts, plain_s)[: max_rows + 1], surcharge)


def _drafting(num_rows: int) -> StepShape:
    return StepShape(1, num_rows, num_draft_tokens=num_rows - 1)


def _fastest_s(runner: ModelRunner, shapes: list[StepShape], least_rounds: int) -> list[float]:
    """The shapes take turns, so that whatever else the machine does falls on all of them."""
    rounds_s: list[list[float]] = []
    while len(rounds_s) < least_rounds or (len(rounds_s) < _MOST_ROUNDS and np.sum(rounds_s) < _BUDGET_S):
        rounds_s.append([run_trial(runner, trial_inputs(runner, shape)) for shape in shapes])
    return [min(each) for each in zip(*rounds_s, strict=True)]


def _interpolated(counts: list[int], times_s: list[float]) -> list[float]:
    """The costs of steps with up to `counts[-1]` rows. A step that took longer than a larger one was disturbed."""
    least_s = [min(times_s[number:]) for number in range(len(times_s))]
    costs = [min(each / least_s[0], 1 + _DEAREST_ROW * (rows - 1)) for rows, each in zip(counts, least_s, strict=True)]
    return [float(each) for each in np.interp(range(counts[-1] + 1), counts, costs)]
