"""The checking parts of gpu.py. Several processes share the card, since most of a cold run is Triton compiling."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import gpu_families
import gpu_kernels
from gpu_timing import GPU, Bench

from triptych_cli.tiny import FAMILY_NAMES
from triptych_common.cpus import most_memory_bytes, num_cores
from triptych_common.settings import GIB
from triptych_kernels.checks.backend import verify_apart
from triptych_kernels.checks.catalogue import every_kernel
from triptych_kernels.checks.isolation import Failure, Workers

MOST_WORKERS = 8
WORKER_CARD_BYTES = 3 * GIB
WORKER_HOST_BYTES = 6 * GIB
TINY_FAMILIES = ["qwen2-vl"]


def kernels(bench: Bench) -> None:
    """The checks of `triptych doctor`, and the same at the shapes that are timed."""
    checks = every_kernel(bench.backend)
    if bench.tiny:  # The interpreter is slow, so it gets the first check of each kernel.
        checks = list({check.kernel: (backend, check) for backend, check in checks[::-1]}.values())
    else:
        checks += gpu_kernels.checks(bench)
    with workers_for(bench) as workers:
        report(verify_apart(workers, checks), "kernel checks")


def families(bench: Bench) -> None:
    """In float32, where a small fault shows, and in the type that is served."""
    names = bench.families or (TINY_FAMILIES if bench.tiny else FAMILY_NAMES)
    backends = [bench.backend] if bench.tiny else [replace(bench.backend, dtype_name="float32"), bench.backend]
    with workers_for(bench) as workers:
        results = workers.map(partial(gpu_families.verify, name, backends) for name in names)
        outcomes = ((False, each.message) if isinstance(each, Failure) else each for each in results)
        report(((passed, f"{name:19}{text}") for name, (passed, text) in zip(names, outcomes, strict=True)), "families")


def workers_for(bench: Bench) -> Workers:
    card_room = bench.free_bytes // WORKER_CARD_BYTES if GPU else 1
    count = max(1, int(min(MOST_WORKERS, num_cores(), card_room, most_memory_bytes() / WORKER_HOST_BYTES)))
    os.environ["OMP_NUM_THREADS"] = str(num_cores() // count)  # For the twins. This process has read it already.
    return Workers(count)


def report(outcomes: Iterable[tuple[bool | None, str]], what: str) -> None:
    """Each is whether it passed, or None if it was skipped, and its line."""
    verdicts = []
    for passed, line in outcomes:
        verdicts.append({True: "ok", False: "FAILED", None: "skipped"}[passed])
        print(f"{verdicts[-1]:9}{line}", flush=True)
    summary = f"{what}: " + ", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts))
    if "FAILED" in verdicts:
        raise SystemExit(summary)
    print(summary)
