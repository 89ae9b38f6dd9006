"""The report as text."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from triptych_cli.bench.report import LATENCIES, STATISTICS, Report, figure, heading


def show(report: Report, *, stderr: bool) -> None:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.print(heading(report), style="bold", soft_wrap=True)
    columns = [Column(name, justify="right", overflow="fold") for name in STATISTICS]
    table = Table("ms", *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for key, label in LATENCIES.items():
        table.add_row(label, *(figure(report[key] and report[key][name]) for name in STATISTICS))
    console.print(table)
    for label, text in _totals(report):
        console.print(f"{label:<12}{text}", soft_wrap=True)
    for cause, failure in report["failures"].items():
        console.print(f"{cause:<12}{failure['count']} × {failure['message']}", style="red", soft_wrap=True)
    for note in report["notes"]:
        console.print(f"{'note':<12}{note}", style="yellow", soft_wrap=True)


def _totals(report: Report) -> list[tuple[str, str]]:
    """The labelled lines under the table: requests, tokens, throughput and goodput."""
    settings = report["settings"]
    requests = report["requests"]
    tokens = report["tokens"]
    outcomes = f"{requests['succeeded']} succeeded, {requests['rejected']} rejected (429), {requests['failed']} failed"
    lines = [("requests", f"{outcomes} in {figure(report['duration_s'])} s")]
    if not requests["succeeded"]:
        return lines
    kinds = [kind for kind in ("prompt", "cached", "output") if tokens[kind] is not None]
    means = ", ".join(f"{tokens[kind] / requests['succeeded']:,.1f} {kind}" for kind in kinds)
    rates = ", ".join(
        f"{figure(rate)} {key.removesuffix('_per_s').replace('_', ' ')}/s"
        for key, rate in report["throughput"].items()
        if rate is not None
    )
    limits = ", ".join(
        f"{name} {limit:g} ms"
        for name in ("TTFT", "TPOT", "total")
        if (limit := settings[f"goodput_{name.lower()}"]) is not None
    )
    return [
        *lines,
        ("tokens", f"{means} per request"),
        ("throughput", rates),
        ("goodput", f"{figure(report['goodput_per_s'])} requests/s ({requests['good']} within {limits})"),
    ]
