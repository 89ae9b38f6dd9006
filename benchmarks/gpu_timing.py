"""The clocks and the check of gpu.py."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

GPU = torch.cuda.is_available()
CALLS_PER_GRAPH = 8
REPLAYS = 7
QUEUED_CALLS = 40

Work = Callable[[], Tensor]


class Bench:
    """The card, or the CPU for Triton's interpreter, and the speed at which it reads memory."""

    def __init__(self, tiny: bool, int8: bool) -> None:
        self.tiny = tiny
        self.int8 = int8
        self.device = torch.device("cuda" if GPU else "cpu")
        self.dtype = torch.bfloat16 if GPU else torch.float16
        probe = torch.rand(1 << (20 if tiny else 30), device=self.device)
        self.bytes_per_ms = probe.nbytes / (replayed_ms(probe.sum) if GPU else step_ms(probe.sum))
        self._larger_than_cache = probe[: 1 << 26].clone()

    def kernel_ms(self, work: Work) -> float:
        """The card's time, as in a CUDA graph. Before each call a read of other memory empties the card's cache."""
        if not GPU:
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
