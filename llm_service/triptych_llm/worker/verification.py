"""Verifies drafts. Each row's token is sampled just as without them, and the next row counts only if that was drafted.

So a sampler's state never sees a rejected token, and a seeded answer is the same whatever was drafted.
"""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from triptych_kernels.sampling.rows import take_rows
from triptych_llm.worker.protocol import SampledToken, SampleResult
from triptych_llm.worker.sampler import Sampler, SamplerState, draw_rows, row_peaks

logger = logging.getLogger(__name__)


@dataclass
class _Verification:
    """How far one sequence has come through its rows of the logits."""

    state: SamplerState
    draft: Sequence[int]
    first_row: int
    results: list[SampleResult] = field(default_factory=list)

    @property
    def rows_left(self) -> range:
        return range(self.first_row + len(self.results), self.first_row + len(self.draft) + 1)

    @property
    def goes_on(self) -> bool:
        """Whether its next row counts."""
        last = self.results[-1]
        if not (self.rows_left and isinstance(last, SampledToken)):
            return False
        return last.token_id == self.draft[len(self.results) - 1] and not last.is_final


def verify(
    sampler: Sampler, logits: Tensor, states: Sequence[SamplerState], drafts: Sequence[Sequence[int]]
) -> list[list[SampleResult]]:
    """Each state's new tokens. `logits` has a row for each state, which one for each token of its draft follows.

    If it raises, no state has moved on.
    """
    if not all(map(math.isfinite, row_peaks(logits).tolist())):  # A wrong draft's NaN can reach the rows before it.
        raise FloatingPointError("the logits of a step with drafts are not finite")
    first_rows = itertools.accumulate((1 + len(draft) for draft in drafts), initial=0)
    going = verifications = list(map(_Verification, states, drafts, first_rows))
    _sample_next_rows(sampler, logits, going)
    try:
        _sample_all_rows(sampler, logits, [each for each in going if each.goes_on and each.state.ignores_history])
        while going := [each for each in going if each.goes_on]:
            _sample_next_rows(sampler, logits, going)
    except Exception:
        logger.exception("verifying drafts failed, so the rest of them count as rejected")
    return [each.results for each in verifications]


def _sample_next_rows(sampler: Sampler, logits: Tensor, going: Sequence[_Verification]) -> None:
    draw = sampler.launch(take_rows(logits, [each.rows_left[0] for each in going]), [each.state for each in going])
    for each, result in zip(going, draw.collect(), strict=True):
        each.results.append(result)


def _sample_all_rows(sampler: Sampler, logits: Tensor, going: Sequence[_Verification]) -> None:
    """The same as row after row, but it waits for the device only once."""
    if not going:
        return
    rows = [row for each in going for row in each.rows_left]
    states = [each.state for each in going for _ in each.rows_left]
    quantiles = [each.state.quantile(ahead) for each in going for ahead in range(len(each.rows_left))]
    chosen = sampler.kernels.choose(take_rows(logits, rows), draw_rows(states, quantiles))
    token_ids = dict(zip(rows, chosen.tolist(), strict=True))
    for each in going:
        while each.goes_on:
            each.results.append(each.state.accept(token_ids[each.rows_left[0]]))
