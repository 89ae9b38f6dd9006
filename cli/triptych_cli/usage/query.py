"""Which totals are asked for: the keys to group by, and the period."""

import argparse
from dataclasses import dataclass
from datetime import UTC, datetime

from triptych_cli import flags
from triptych_common.errors import quoted

KEYS = ("tenant", "user", "model", "day", "outcome")
EARLIEST = datetime.min.replace(tzinfo=UTC)
LATEST = datetime.max.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Query:
    """Totals for each combination of the keys `by`, of the requests that ended from `since` on and before `until`."""

    by: tuple[str, ...]
    since: datetime
    until: datetime

    def __post_init__(self) -> None:
        if self.since >= self.until:
            raise flags.UsageError("--until must be later than --since; for a single day, give it the next day")


def keys(text: str) -> tuple[str, ...]:
    """Parses --by."""
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in KEYS:
            raise argparse.ArgumentTypeError(f"{quoted(name)} is not one of {', '.join(KEYS)}")
    return names


def moment(text: str) -> datetime:
    """Parses an ISO 8601 date or time, which is UTC unless it has an offset."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not like 2027-01-31 or 2027-01-31T09:00+01:00") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
