"""How long the steps of each shape have taken."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from triptych_llm.layers.cache_size import TableShape, keys_seen
from triptych_llm.worker.model_runner import ChunkInput

_MEMORY = 32  # Steps of one shape that its average remembers.


class StepWork(NamedTuple):
    """The quantities that a step's time is linear in, near enough."""

    steps: float = 1  # Reading the weights.
    tokens: float = 0
    samples: float = 0  # Rows of logits, to sample from or to score a prompt by.
    keys_read: float = 0
    key_pairs: float = 0  # Each token with each key that it sees.
    cross_embeddings: float = 0  # Projected to keys and values.

    @classmethod
    def of(cls, inputs: Iterable[ChunkInput], tables: Sequence[TableShape] = ()) -> "StepWork":
        """Keys beyond the windows of `tables` do not count."""
        has_windows = any(table.window for table in tables)
        num_tokens = samples = cross_embeddings = 0
        keys_read = key_pairs = 0.0
        for each in inputs:
            tokens = each.tokens
            keys = tokens.stop + each.layout.cross_slots if tokens else 0
            num_tokens += len(tokens)
            samples += each.chunk.num_logits + len(each.chunk.to_score)
            middle = keys - len(tokens) // 2
            keys_read += keys_seen(tables, keys) if has_windows else keys
            key_pairs += len(tokens) * (keys_seen(tables, middle) if has_windows else middle)
            cross_embeddings += len(each.chunk.token_ids) - len(tokens)
        return cls(1, num_tokens, samples, keys_read, key_pairs, cross_embeddings)

    def shape(self) -> tuple[int, ...]:
        """Equal for steps whose sizes are within a factor of two."""
        sizes = self.tokens, self.samples, self.keys_read, self.cross_embeddings
        return tuple(int(size).bit_length() for size in sizes)


class StepAverage(NamedTuple):
    """The moving average of the steps of one shape."""

    num_steps: int = 0
    work: StepWork = StepWork()
    seconds: float = 0.0


class StepTimes:
    """A moving average for each shape of step. One thread records, and any may read."""

    def __init__(self) -> None:
        self.total_s = 0.0
        self._by_shape: dict[tuple[int, ...], StepAverage] = {}

    def record(self, work: StepWork, seconds: float) -> None:
        self.total_s += seconds
        shape = work.shape()
        before = self._by_shape.get(shape, StepAverage())
        count = min(before.num_steps + 1, _MEMORY)
        mean_work = StepWork(*(mean + (new - mean) / count for mean, new in zip(before.work, work, strict=True)))
        self._by_shape[shape] = StepAverage(count, mean_work, before.seconds + (seconds - before.seconds) / count)

    def averages(self) -> list[StepAverage]:
        return list(self._by_shape.copy().values())
