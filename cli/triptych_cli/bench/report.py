"""Turns records into the report, which is the JSON and the source of the table and the plot."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from triptych_cli.bench.record import Record
from triptych_cli.bench.settings import BenchSettings
from triptych_cli.bench.workload import DEFAULT_IMAGE_SIZE, Workload
from triptych_cli.rest import printable

Report = dict[str, Any]

LATENCIES = {
    "ttft_ms": "first token (TTFT)",
    "tpot_ms": "per output token (TPOT)",
    "itl_ms": "between chunks (ITL)",
    "total_ms": "whole request",
}
STATISTICS = ("mean", "p50", "p90", "p95", "p99", "max")
_NOTABLE_LAG_MS = 50


def summarize(workload: Workload, records: Sequence[Record]) -> Report:
    """Builds the report. Latencies and throughput count only the requests that succeeded."""
    settings = workload.settings
    origin = min((record.start for record in records), default=0.0)
    duration = max((record.end for record in records), default=0.0) - origin
    done = [record for record in records if not record.cause]
    causes = Counter(record.cause for record in records if record.cause)
    messages = {record.cause: record.message for record in reversed(records)}
    good = sum(_is_good(record, settings) for record in done)
    prompt = _sum(record.prompt_tokens for record in done)
    output = sum(record.output_tokens for record in done)

    def per_second(count: int | None) -> float | None:
        return count / duration if count is not None and duration else None

    report = {
        "settings": _settings(workload),
        "duration_s": duration,
        "requests": {
            "succeeded": len(done),
            "good": good,
            "rejected": causes["http_429"],
            "failed": causes.total() - causes["http_429"],
            "unfinished": settings.requests - len(records),
        },
        "failures": {cause: {"count": count, "message": messages[cause]} for cause, count in causes.most_common()},
        "tokens": {
            "prompt": prompt,
            "cached": _sum(record.cached_tokens for record in done),
            "output": output,
            "source": "chunks" if any(record.completion_tokens is None for record in done) else "usage",
        },
        "throughput": {
            "requests_per_s": per_second(len(done)),
            "prompt_tokens_per_s": per_second(prompt),
            "output_tokens_per_s": per_second(output),
        },
        "goodput_per_s": per_second(good),
        "ttft_ms": _spread([record.ttft_ms for record in done]),
        "tpot_ms": _spread([record.tpot_ms for record in done if record.tpot_ms is not None]),
        "itl_ms": _spread([gap for record in done for gap in record.itl_ms]),
        "total_ms": _spread([record.total_ms for record in done]),
        "send_lag_ms": max((1000 * (record.sent - record.start) for record in records), default=0.0),
    }
    entries = [_record_json(record, origin, settings) for record in sorted(records, key=lambda record: record.start)]
    return report | {"notes": _notes(report, done, settings), "records": entries}


def heading(report: Report) -> str:
    settings = report["settings"]
    load = f"{settings['rate']:g} requests/s" if settings["rate"] else f"concurrency {settings['concurrency']}"
    return printable(f"{settings['served_model_name']} at {settings['url']}, {load}, seed {settings['seed']}")


def figure(value: float | None) -> str:
    """A number as the table and the plot show it."""
    return "-" if value is None else f"{value:,.{2 if value < 10 else 1}f}"


def _settings(workload: Workload) -> dict[str, Any]:
    """The settings as they were used, with defaults filled in, and without the API key or output paths."""
    settings = workload.settings
    generated = settings.image_count and not settings.image
    used = dataclasses.replace(
        settings,
        served_model_name=workload.model,
        seed=workload.seed,
        concurrency=None if settings.rate else settings.concurrency or 1,
        images=settings.image_count,
        image_size=(settings.image_size or DEFAULT_IMAGE_SIZE) if generated else None,
    )
    return {name: value for name, value in vars(used).items() if name not in ("api_key", "json", "plot")}


def _is_good(record: Record, settings: BenchSettings) -> bool:
    """Whether a request counts towards goodput: it succeeded within every latency limit."""
    return (
        not record.cause
        and record.ttft_ms <= settings.goodput_ttft
        and (record.tpot_ms or 0) <= settings.goodput_tpot
        and (settings.goodput_total is None or record.total_ms <= settings.goodput_total)
    )


def _sum(counts: Iterable[int | None]) -> int | None:
    """The sum of the counts, or None if there are none or any is unknown."""
    values = list(counts)
    return sum(filter(None, values)) if values and None not in values else None


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    figures = [np.mean(values), *np.percentile(values, [50, 90, 95, 99, 100])]
    return dict(zip(STATISTICS, map(float, figures), strict=True))


def _record_json(record: Record, origin: float, settings: BenchSettings) -> dict[str, Any]:
    return {
        "start_s": record.start - origin,
        "ttft_ms": None if record.cause else record.ttft_ms,
        "tpot_ms": None if record.cause else record.tpot_ms,
        "total_ms": record.total_ms,
        "prompt_tokens": record.prompt_tokens,
        "output_tokens": record.output_tokens,
        "good": _is_good(record, settings),
        "cause": record.cause,
    }


def _notes(report: Report, done: Sequence[Record], settings: BenchSettings) -> list[str]:
    """The caveats that a reader must know before comparing these figures with others."""
    notes = []
    if unfinished := report["requests"]["unfinished"]:
        notes.append(f"Interrupted. Requests that had not finished are left out ({unfinished}).")
    if report["tokens"]["source"] == "chunks":
        notes.append("The server sent no usage, so each chunk counts as one token.")
    counts = [record.completion_tokens for record in done if record.completion_tokens is not None]
    if settings.endpoint == "chat" and (short := sum(count < settings.output_tokens for count in counts)):
        notes.append(f"{short} of the answers stopped short of {settings.output_tokens} tokens.")
    if silent := sum(not record.chunks for record in done):
        notes.append(f"{silent} of the answers had no text, so their end counts as their first token.")
    if (lag := report["send_lag_ms"]) > _NOTABLE_LAG_MS:
        notes.append(f"This client sent requests up to {lag:.0f} ms late, and the latencies include that.")
    return notes
