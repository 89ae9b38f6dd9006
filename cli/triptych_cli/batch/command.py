"""One run of a batch: find what the output lacks, send that, and report on the whole batch."""

import asyncio
import sys

from triptych_cli.batch import server
from triptych_cli.batch.client import Client
from triptych_cli.batch.input_file import InputFile, Line, open_input
from triptych_cli.batch.output_file import OutputFile, Result, open_output, result_of
from triptych_cli.batch.progress import Progress
from triptych_cli.batch.sender import Sender
from triptych_cli.batch.settings import BatchSettings
from triptych_cli.batch.totals import Totals
from triptych_cli.rest import SOME_FAILED, allow_many_sockets
from triptych_common.errors import StartupError


def batch(settings: BatchSettings, input_path: str, output_path: str, model: str | None) -> None:
    allow_many_sockets()
    totals = Totals()
    with open_input(input_path, model) as source, open_output(output_path, source) as output:
        pending = _resume(source, output, totals)
        try:
            if pending:
                asyncio.run(_settle(settings, source, pending, output, totals))
        finally:
            if totals.succeeded or totals.failed:
                print(totals.summary(len(source.lines)), flush=True)
    if totals.succeeded + totals.failed < len(source.lines):
        raise StartupError("some lines got no answer; the same command tries them again")
    if totals.failed:
        sys.exit(SOME_FAILED)


def _resume(source: InputFile, output: OutputFile, totals: Totals) -> list[Line]:
    """Adds up the results that earlier runs gave these lines, and returns the lines that have none."""
    pending = {line.custom_id or (line.result_id,): line for line in source.lines}
    changed = []
    for result in output.earlier_results():
        if line := pending.pop(result["custom_id"] or (result["id"],), None):
            totals.add(result)
            if result["id"] != line.result_id:
                changed.append(line.number)
    if done := len(source.lines) - len(pending):
        print(f"{output.path} has results for {done:,} of {len(source.lines):,} requests", file=sys.stderr)
    if changed:
        print(
            f"warning: {len(changed):,} of them, first that of line {min(changed)}, came from another text than the "
            "line has now; delete a result to have its line sent again",
            file=sys.stderr,
        )
    return list(pending.values())


async def _settle(
    settings: BatchSettings, source: InputFile, pending: list[Line], output: OutputFile, totals: Totals
) -> None:
    progress = Progress(len(pending))

    def record(result: Result) -> None:
        output.append(result)
        totals.add(result)
        progress.count(result)

    models = {line.model for line in source.lines if line.model is not None}
    async with Client(settings) as client, progress.shown():
        served = await server.served_models(client, settings, models, progress)
        concurrency = settings.concurrency or await server.full_load(client, models & {"", *served})
        for line in pending:
            if line.fault:
                record(result_of(line, None, line.fault))
        sender = Sender(settings, client, source, served, concurrency, record, progress)
        await sender.send([line for line in pending if not line.fault])
