"""A recording's progress, as a bar on standard error if that is a terminal."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from triptych_cli.rest import clock
from triptych_cli.transcribe.client import OnProgress


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[OnProgress]:
    """The bar pulses until the first report, and is gone after the block."""
    console = Console(stderr=True)
    name = Column(no_wrap=True, overflow="ellipsis", max_width=console.width // 3)
    bar = Progress(
        TextColumn("{task.description}", markup=False, table_column=name),
        BarColumn(),
        TextColumn("{task.fields[status]}"),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=None, status="sending")

    def show(position_s: float, duration_s: float) -> None:
        bar.update(task, completed=position_s, total=duration_s, status=f"{clock(position_s)} of {clock(duration_s)}")

    with bar if console.is_interactive else contextlib.nullcontext():
        yield show
