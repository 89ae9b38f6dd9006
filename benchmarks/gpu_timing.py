"""The card and the clocks of gpu.py."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from triptych_kernels import Kernels
from triptych_kernels.checks.backend import Backend
from triptych_kernels.selection import KV_DTYPES

GPU = torch.cuda.is_available()
CALLS_PER_GRAPH = 8
REPLAYS = 7
QUEUED_CALLS = 40

Work = Callable[[], Tensor]


class Skipped(Exception):
    """Its text says what this card cannot run."""


@dataclass(frozen=True)
class Interpreted(Backend):
    """The Triton kernels on the CPU, by default in float16, since the interpreter's bfloat16 products are wrong."""

    def build(self) -> Kernels:
        from triptych_kernels.cuda.backend import TritonKernels

        dtype = torch.float32 if self.dtype_name == "float32" or self.overflows_float16 else torch.float16
        return TritonKernels(torch.device("cpu"), dtype, self.quantization == "int8", KV_DTYPES[self.kv_dtype_name])


class Bench:
    """The card with the backend that a service would choose, or Triton's interpreter, and the speed of its memory."""

    def __init__(self, tiny: bool, int8: bool, families: Sequence[str] = ()) -> None:
        self.tiny = tiny
        self.int8 = int8
        self.families = families  # If only some are to be checked.
        self.backend = Backend("cuda") if GPU else Interpreted("cpu")
        kernels = self.kernels()
        self.device = kernels.device
        self.dtype = kernels.dtype
        self._times_graphs = GPU and kernels.replays
        probe = torch.rand(1 << 20 if tiny else min(1 << 30, self.free_bytes // 8), device=self.device)
        self.bytes_per_ms = probe.nbytes / (replayed_ms(probe.sum) if GPU else step_ms(probe.sum))
        self._larger_than_cache = probe[: 1 << 26].clone()

    @property
    def free_bytes(self) -> int:
        """Of the card, once torch has given back what it only keeps in reserve."""
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def kernels(self, **flags: Any) -> Kernels:
        """`flags` are fields of a Backend."""
        return replace(self.backend, **flags).build()

    def kernel_ms(self, work: Work) -> float:
        """The card's time, as in a CUDA graph. Before each call a read of other memory empties the card's cache.

        A backend that records no graphs is timed as it runs, with its launches.
        """
        if not self._times_graphs:
            return step_ms(work)
        flush = self._larger_than_cache.sum
        return statistics.median(replayed_ms(flush, work) - replayed_ms(flush) for _ in range(3))

    def share(self, num_bytes: float, ms: float) -> str:
        return f"{num_bytes / self.bytes_per_ms / ms:.0%} of the limit"


def replayed_ms(*works: Work) -> float:
    """The median time of all these in turn."""
    for work in works:
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for work in works * CALLS_PER_GRAPH:
            work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / CALLS_PER_GRAPH


def step_ms(work: Work, rounds: int = 20) -> float:
    """By the host's clock, so that launches count."""
    times = []
    for _ in range(rounds if GPU else 2):
        started = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:]) * 1e3


def queued_ms(work: Work) -> float:
    """Of calls that follow each other with no wait, so that the host's part overlaps the card's."""
    return step_ms(lambda: [work() for _ in range(QUEUED_CALLS)][-1], rounds=4) / QUEUED_CALLS


def error(actual: Tensor, expected: Tensor, most: float) -> str:
    relative = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not relative < most:
        raise SystemExit(f"wrong result: a relative error of {relative:.3f}")
    return f"error {relative:.4f}"
