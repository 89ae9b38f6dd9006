"""One run of the load test: check the settings, warm up, prepare the requests, measure, and report."""

import asyncio
import contextlib
import json
import os
import secrets
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from triptych_cli.bench import load, table
from triptych_cli.bench.client import Client
from triptych_cli.bench.record import Record
from triptych_cli.bench.report import Report, summarize
from triptych_cli.bench.settings import BenchSettings
from triptych_cli.bench.spool import spool
from triptych_cli.bench.workload import Workload
from triptych_cli.files import writing
from triptych_cli.rest import allow_many_sockets
from triptych_common.errors import StartupError


def bench(settings: BenchSettings) -> None:
    _check(settings)
    allow_many_sockets()
    with tempfile.TemporaryFile() as file:
        workload = asyncio.run(_warm_up(settings, file))
        records = _measure(workload, file)
    report = summarize(workload, records)
    _publish(settings, report, records)
    if not report["requests"]["succeeded"]:
        raise StartupError("no request succeeded")
    if report["requests"]["unfinished"]:
        raise KeyboardInterrupt


def _check(settings: BenchSettings) -> None:
    """Finds, before the run, the mistakes that would stop the report from being written. It changes no file."""
    try:
        json.dumps(settings.extra_body, allow_nan=False)
    except ValueError:
        raise StartupError("--extra-body: JSON has no NaN or Infinity") from None
    for path in (settings.json, settings.plot):
        if path and path != "-":
            existed = os.path.lexists(path)
            with writing(path):
                Path(path).open("a").close()
                if not existed:
                    os.remove(path)


async def _warm_up(settings: BenchSettings, file: IO[bytes]) -> Workload:
    """Settles the model and the seed, and sends one unmeasured request, which must succeed."""
    async with Client(settings, connect_timeout=10) as client:
        model = settings.served_model_name or await client.first_model()
        workload = Workload(settings, model, secrets.randbits(32) if settings.seed is None else settings.seed)
        body = spool(file, workload.body(settings.requests))  # The index that no measured request has.
        with _progress() as progress:
            progress.add_task("warming up", total=1)
            record = await client.send(workload, body)
    if record.cause:
        hint = "; try --no-vllm-fields" if "ignore_eos" in record.message or "stream_include" in record.message else ""
        url = settings.url + workload.route
        raise StartupError(f"the warm-up request to {url} failed ({record.cause}): {record.message}{hint}")
    return workload


def _measure(workload: Workload, file: IO[bytes]) -> list[Record]:
    """Prepares every body, then sends them. After Ctrl-C it returns the records of the requests that had ended."""
    count = workload.settings.requests
    failed = 0
    records: list[Record] = []

    def ended(record: Record) -> None:
        nonlocal failed
        records.append(record)
        failed += bool(record.cause)
        progress.update(task, advance=1, description=f"measuring, {failed} failed" if failed else None)

    with _progress() as progress:
        task = progress.add_task("preparing", total=count)
        bodies = []
        for index in range(count):
            bodies.append(spool(file, workload.body(index)))
            progress.advance(task)
        progress.reset(task, description="measuring")
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(load.offer(workload, bodies, ended))
    return records


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    # Drawing takes the GIL from the timing loop, so it is rare.
    return Progress(
        "{task.description}", *columns,
        console=console, refresh_per_second=2, transient=True, disable=not console.is_terminal,
    )  # fmt: skip


def _publish(settings: BenchSettings, report: Report, records: Sequence[Record]) -> None:
    """Prints the table, and writes the JSON and the plot if they were asked for."""
    table.show(report, stderr=settings.json == "-")
    if settings.json:
        text = json.dumps(report, indent=2, allow_nan=False) + "\n"
        if settings.json == "-":
            sys.stdout.write(text)
        else:
            with writing(settings.json):
                Path(settings.json).write_text(text)
    if settings.plot:
        from triptych_cli.bench.plot import draw

        with writing(settings.plot):
            draw(report, records, settings.plot)
