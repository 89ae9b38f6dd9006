"""The time of any step, predicted from the steps that have run."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from triptych_llm.serving.capacity.experts import DENSE, ExpertChoice
from triptych_llm.worker.step_times import StepAverage, StepWork

_SIZES = slice(1, 4)  # Of a StepWork: tokens, samples and keys read.


class StepModel:
    """Linear fits to the steps that have run, one for each shape that is asked about.

    A fit is of relative errors, and gives the most weight to shapes that are near its own and have run often.
    """

    def __init__(self, averages: Sequence[StepAverage], experts: ExpertChoice = DENSE) -> None:
        self._experts = experts
        self._counts = np.array([each.num_steps for each in averages], np.float64)
        self._work = np.array([self._quantities(each.work) for each in averages], np.float64)
        self._seconds = np.array([each.seconds for each in averages], np.float64)
        self._costs_s: dict[tuple[int, ...], NDArray[np.float64]] = {}

    def predict_s(self, work: StepWork) -> float:
        if (shape := work.shape()) not in self._costs_s:
            self._costs_s[shape] = self._fit(work)
        return float(self._costs_s[shape] @ self._quantities(work))

    def slowdown(self, others: Sequence[StepAverage]) -> float:
        """How many times longer those steps took than this model predicts."""
        measured_s = sum(each.num_steps * each.seconds for each in others)
        return measured_s / sum(each.num_steps * self.predict_s(each.work) for each in others)

    def _quantities(self, work: StepWork) -> tuple[float, ...]:
        """With experts there is one more: the share of them that is read, which grows ever slower with the tokens."""
        return work if self._experts == DENSE else (*work, self._experts.share_read(work.tokens))

    def _fit(self, near: StepWork) -> NDArray[np.float64]:
        """The seconds that a unit of each quantity costs."""
        distance = np.square(np.log2((1 + self._work[:, _SIZES]) / (1 + np.array(near[_SIZES])))).sum(1)
        weights = np.sqrt(self._counts) / (1 + distance)
        system = self._work * (weights / self._seconds)[:, None]
        scales = system.max(0).clip(1e-12)  # The columns differ by many orders of magnitude.
        scaled_costs_s: NDArray[np.float64] = nnls(system / scales, weights)[0]
        return np.divide(scaled_costs_s, scales)
