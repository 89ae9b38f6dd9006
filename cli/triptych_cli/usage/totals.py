"""The sums of billed charges, for each combination of some keys."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from triptych_cli.usage.line import US_A_SECOND, Charge
from triptych_cli.usage.query import Query

FIGURES = ("requests", "prompt_tokens", "completion_tokens", "encoder_tokens", "cached_tokens", "audio_seconds")


@dataclass(slots=True)
class Sums:
    """What some requests used."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    encoder_tokens: int = 0
    cached_tokens: int = 0
    audio_us: int = 0

    def add(self, used: "Charge | Sums", requests: int) -> None:
        self.requests += requests
        self.prompt_tokens += used.prompt_tokens
        self.completion_tokens += used.completion_tokens
        self.encoder_tokens += used.encoder_tokens
        self.cached_tokens += used.cached_tokens
        self.audio_us += used.audio_us

    @property
    def audio_seconds(self) -> float:
        return self.audio_us / US_A_SECOND

    def figures(self) -> tuple[float, ...]:
        """In the order of FIGURES."""
        return tuple(getattr(self, name) for name in FIGURES)


class Totals:
    """The answer to a query. Give it billed charges only, so that no request falls into two periods."""

    def __init__(self, charges: Iterable[Charge], query: Query) -> None:
        self.by = query.by
        self._sums: dict[Any, Sums] = defaultdict(Sums)
        group_of = operator.attrgetter(*query.by)  # It gives a tuple only for several keys.
        for charge in charges:
            if query.since <= charge.time < query.until:
                self._sums[group_of(charge)].add(charge, 1)

    def rows(self) -> Iterator[tuple[list[str], Sums]]:
        """The values of the keys and their sums, sorted by the values."""
        for group in sorted(self._sums):
            values = group if len(self.by) > 1 else (group,)
            yield [str(value) for value in values], self._sums[group]

    def overall(self) -> Sums:
        overall = Sums()
        for sums in self._sums.values():
            overall.add(sums, sums.requests)
        return overall
