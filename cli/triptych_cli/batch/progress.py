"""A run's progress on standard error: a bar on a terminal, and otherwise a line now and then."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from triptych_cli.batch.output_file import Result
from triptych_cli.rest import clock, one_line

_REDRAW_S = 0.5
_LOG_LINE_S = 10.0
_FAILURES_SHOWN = 10


class Progress:
    """Counts the `total` lines that this run has to settle. `trouble` is the last failure since an answer came."""

    def __init__(self, total: int) -> None:
        self.trouble = ""
        self._total = total
        self._done = 0
        self._failed = 0
        self._answered = 0  # Lines that were refused here took no time, and say nothing of the rest.
        self._started = monotonic()
        self._last_answer = self._started
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)

    def count(self, result: Result) -> None:
        self._done += 1
        if result["response"] is not None:
            self._answered += 1
            self._last_answer = monotonic()
        if error := result["error"]:
            self._fail(f"line {error['line']}: {error['message']}")

    def skip(self, line_number: int, cause: str) -> None:
        self._total -= 1
        self._say(f"line {line_number} is left for the next run: {cause}")

    def status(self) -> str:
        facts = [f"{self._done:,} of {self._total:,} done"]
        if self._failed:
            facts.append(f"{self._failed:,} failed")
        facts.append(f"{clock(monotonic() - self._started)} elapsed")
        if self._answered:
            facts.append(f"about {clock(self._left_s())} left")
        return ", ".join(facts) + (f"; last failure: {self.trouble}" if self.trouble else "")

    @contextlib.asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        showing = asyncio.create_task(self._draw() if self._console.is_interactive else self._log())
        try:
            yield
        finally:
            showing.cancel()
            await asyncio.wait([showing])

    def _left_s(self) -> float:
        """Goes by the whole run's pace, since a server that batches answers in waves."""
        each_s = (self._last_answer - self._started) / self._answered
        return max(0.0, each_s * (self._total - self._done) - min(monotonic() - self._last_answer, each_s))

    async def _draw(self) -> None:
        with Live(console=self._console, auto_refresh=False, transient=True) as live:
            while True:
                row = Table.grid(padding=(0, 1))
                row.add_row(ProgressBar(self._total, self._done, width=20), Text(self.status()))
                live.update(row, refresh=True)
                await asyncio.sleep(_REDRAW_S)

    async def _log(self) -> None:
        """The lines grow rarer, to one every five minutes."""
        while True:
            await asyncio.sleep(min(max((monotonic() - self._started) / 10, _LOG_LINE_S), 300))
            self._say(self.status())

    def _fail(self, message: str) -> None:
        self._failed += 1
        if self._failed <= _FAILURES_SHOWN:
            self._say(one_line(message))
        elif self._failed == _FAILURES_SHOWN + 1:
            self._say("further failures are only in the output file")

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)
