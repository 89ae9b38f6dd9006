"""Predicts a step's duration from the steps that have run."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from triptych_llm.worker.model_runner import Piece

_MEMORY = 32  # Steps of one kind that its average remembers.


class Work(NamedTuple):
    """What a step's time is linear in, near enough."""

    steps: float = 1  # Reading the weights.
    tokens: float = 0
    answers: float = 0  # Logits, sampling and streaming.
    keys_read: float = 0
    key_pairs: float = 0  # Each token with each key that it sees.
    cross_rows: float = 0

    @classmethod
    def of(cls, pieces: Iterable[Piece], packing: int) -> "Work":
        tokens = answers = keys_read = key_pairs = cross_rows = 0
        for piece in pieces:
            span = piece.span
            keys = (span.stop + piece.layout.cross_len // packing) * bool(span)
            tokens, answers, keys_read = tokens + len(span), answers + piece.needs_logits, keys_read + keys
            key_pairs += len(span) * (keys - len(span) // 2)
            cross_rows += len(piece.tokens) - len(span)
        return cls(1, tokens, answers, keys_read, key_pairs, cross_rows)

    def kind(self) -> tuple[int, ...]:
        return tuple(int(count).bit_length() for count in (self.tokens, self.answers, self.keys_read, self.cross_rows))


class StepTimes:
    """Keeps a moving average for each kind of step. One thread records, and any may predict."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[int, ...], tuple[int, list[float]]] = {}  # A count, and the mean work and seconds.

    def record(self, work: Work, seconds: float) -> None:
        count, means = self._kinds.get(kind := work.kind(), (0, [0.0] * (len(work) + 1)))
        count = min(count + 1, _MEMORY)
        self._kinds[kind] = (
            count,
            [mean + (new - mean) / count for mean, new in zip(means, (*work, seconds), strict=True)],
        )

    def predict_s(self, steps: Sequence[Work]) -> float:
        """Of steps that are alike, in all. The fit is of relative errors, and trusts steps like these the most."""
        counts, means = (np.array(column, np.float64) for column in zip(*self._kinds.copy().values(), strict=True))
        wanted, work, seconds = np.array(steps, np.float64), means[:, :-1], means[:, -1]
        distance = np.square(np.log2((1 + work[:, 1:4]) / (1 + wanted.mean(0)[1:4]))).sum(1)
        weights = np.sqrt(counts / (1 + distance) ** 2)
        return float(wanted.sum(0) @ _non_negative_fit(work * (weights / seconds)[:, None], weights))


def _non_negative_fit(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """There are so few columns that every subset of them can be tried."""
    scales = np.abs(rows).max(0).clip(1e-12)

    def fitted(used: tuple[bool, ...]) -> np.ndarray:
        return np.linalg.lstsq(rows / scales * used, targets)[0].clip(0) * used / scales

    fits = map(fitted, itertools.product((True, False), repeat=rows.shape[1]))
    return min(fits, key=lambda costs: np.square(rows @ costs - targets).sum())
