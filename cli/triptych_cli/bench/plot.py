"""The report as a picture: three distributions above a timeline of the requests."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from triptych_cli.bench.record import Record
from triptych_cli.bench.report import LATENCIES, Report, figure, heading

_BLUE = "#0072b2"
_ORANGE = "#e69f00"
_RED = "#c1272d"
_GREY = "#c4c9cf"


def draw(report: Report, records: Sequence[Record], path: str) -> None:
    picture = Figure(figsize=(12, 7.5), dpi=130, layout="constrained")
    panels = picture.subplot_mosaic("abc;ddd", height_ratios=[1, 1.25])
    settings = report["settings"]
    rates = report["throughput"]
    picture.suptitle(
        f"{heading(report)}\n{figure(rates['requests_per_s'])} requests/s,  "
        f"{figure(rates['output_tokens_per_s'])} output tokens/s,  "
        f"goodput {figure(report['goodput_per_s'])} requests/s",
        parse_math=False,
        linespacing=1.5,
    )
    done = [record for record in records if not record.cause]
    per_token = [record.tpot_ms for record in done if record.tpot_ms is not None]
    _distribution(panels["a"], report, "ttft_ms", [record.ttft_ms for record in done], settings["goodput_ttft"])
    _distribution(panels["b"], report, "tpot_ms", per_token, settings["goodput_tpot"])
    _distribution(panels["c"], report, "itl_ms", [gap for record in done for gap in record.itl_ms], None)
    panels["a"].set_ylabel("share at or below")
    _timeline(panels["d"], report)
    for axes in panels.values():
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        axes.set_xlim(left=0)
    picture.savefig(path)


def _distribution(axes: Axes, report: Report, key: str, values: Sequence[float], limit: float | None) -> None:
    """Draws one latency's cumulative distribution, with its percentiles and its goodput limit."""
    axes.set(title=LATENCIES[key], xlabel="ms", ylim=(0, 1.04))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if not values:
        axes.text(0.5, 0.5, "no data", ha="center", color="grey", transform=axes.transAxes)
        return
    shares = np.linspace(0, 1, 1001)
    axes.plot(np.quantile(values, shares), shares, color=_BLUE)
    for percent, marker in ((50, "o"), (90, "s"), (99, "^")):
        value = report[key][f"p{percent}"]
        axes.plot(value, percent / 100, marker, color=_BLUE, label=f"p{percent}  {figure(value)}")
    if limit and limit < 2 * max(values):  # A distant limit would squash the curve.
        axes.axvline(limit, color=_ORANGE, linestyle="--", label=f"limit  {limit:g}")
    axes.update_datalim([(0, 0)])
    axes.legend(loc="best", fontsize="small")


def _timeline(axes: Axes, report: Report) -> None:
    """Draws a bar for each request, from its arrival to its end, coloured by phase and outcome."""
    records = report["records"]
    bars: dict[str, list[tuple[int, float, float]]] = {_GREY: [], _BLUE: [], _ORANGE: [], _RED: []}
    for number, record in enumerate(records, 1):
        start = record["start_s"]
        end = start + record["total_ms"] / 1000
        if record["cause"]:
            bars[_RED].append((number, start, end))
        else:
            first = start + record["ttft_ms"] / 1000
            bars[_GREY].append((number, start, first))
            bars[_BLUE if record["good"] else _ORANGE].append((number, first, end))
    labels = ("waiting for the first token", "streaming, within the limits", "streaming, over a limit", "failed or 429")
    for (colour, spans), label in zip(bars.items(), labels, strict=True):
        if spans:
            numbers, starts, ends = np.array(spans).T
            axes.hlines(numbers, starts, ends, colour, linewidth=np.clip(160 / len(records), 0.4, 8))
            axes.plot([], [], color=colour, linewidth=6, label=label)
            if colour == _RED:  # A refusal is too quick to show as a bar.
                axes.plot(ends, numbers, "x", color=colour, markersize=4)
    axes.set(xlabel="seconds", ylabel="request, by arrival", ylim=(len(records) + 1, 0))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    if records:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
