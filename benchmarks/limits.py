"""The most that this machine can do: float32 arithmetic, and reading memory.

    python benchmarks/limits.py

Other benchmarks measure these between their own timings, and give those as shares of them.
"""

# mypy: allow-untyped-decorators

import functools
import time
from collections.abc import Callable
from typing import Any

import numba
import torch
from numba.core import cgutils
from numba.extending import intrinsic

from triptych_kernels import Kernels, select_kernels
from triptych_kernels.cpu.memory import Arena
from triptych_kernels.cpu.simd import FLOATS, LANES, VECTOR, emit_fma, lane_sum, load, pointer, splat
from triptych_kernels.cpu.target import TILE_ROWS, TILE_VECTORS

PROBE_BYTES = 1 << 30
STREAMS = (1, 2, 3, 4, 6)  # That each thread reads side by side. Which is fastest depends on the processor.
STAGGER_FLOATS = 5 * LANES  # So that the streams do not fall into the same sets of the cache.
CHAINS = TILE_ROWS * TILE_VECTORS  # As many sums as the registers hold, so that no multiply-add waits for another.
TURNS = 1_000_000  # About 2 ms, so that some bursts are undisturbed.
BURSTS = 50


@functools.cache
def stream_reader(streams: int) -> Callable[[Any, int], float]:
    """Compiles a sum of an array, of which each thread reads so many parts side by side."""

    @numba.njit(parallel=True)
    def read(data: Any, threads: int) -> float:
        length = len(data) // (threads * streams * LANES) * LANES - STAGGER_FLOATS
        total = 0.0
        for thread in numba.prange(threads):
            sums = splat(0.0)
            for i in range(0, length, LANES):
                line = load(pointer(data), thread * streams * length + i)
                for stream in range(1, streams):
                    line = line + load(pointer(data), (thread * streams + stream) * length + i)
                sums = sums + line
            total += lane_sum(sums)
        return total

    return read


def seconds(work: Callable[[], object]) -> float:
    """`work` must wait for the device."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class MemoryProbe:
    """Reads a buffer far larger than any cache, in several ways. On a CPU it lies in huge pages, as the weights do."""

    def __init__(self, kernels: Kernels) -> None:
        self._readers: list[Callable[[], object]] = []
        if kernels.device.type == "cpu":
            data = Arena().empty((PROBE_BYTES // 4,), torch.float32).uniform_()
            self._readers += [functools.partial(stream_reader(n), data.numpy(), kernels.threads) for n in STREAMS]
        else:
            data = torch.ones(PROBE_BYTES // 4, device=kernels.device)
        self._readers.append(lambda: data.sum().item())
        self.bytes_per_s = 0.0

    def measure(self) -> None:
        self.bytes_per_s = max(self.bytes_per_s, *(PROBE_BYTES / seconds(read) for read in self._readers))


@intrinsic
def _multiply_adds(_: Any, turns: Any, factor: Any) -> Any:
    """Each turn is CHAINS multiply-adds of vectors, and reads no memory."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        starts = torch.arange(float(CHAINS * LANES)).view(CHAINS, LANES)  # The compiler would merge equal ones.
        chains = [cgutils.alloca_once_value(builder, FLOATS(start)) for start in starts.tolist()]
        with cgutils.for_range(builder, args[0]):
            for chain in chains:
                builder.store(emit_fma(builder, args[1], args[1], builder.load(chain)), chain)
        return functools.reduce(builder.fadd, map(builder.load, chains))

    return VECTOR(turns, factor), codegen


@numba.njit(parallel=True)
def _burst(threads: int, turns: int, factor: float) -> float:
    total = 0.0
    for thread in numba.prange(threads):
        total += lane_sum(_multiply_adds(turns, splat(factor + thread)))
    return total


def peak_flop_per_s() -> float:
    """What all of numba's threads reach in float32 when they only multiply and add in their registers."""
    threads = numba.get_num_threads()
    fastest_s = min(seconds(lambda: _burst(threads, TURNS, 0.5)) for _ in range(BURSTS))
    return 2 * LANES * CHAINS * TURNS * threads / fastest_s


def peak_bytes_per_s(kernels: Kernels | None = None) -> float:
    """The best speed at which anything here reads the memory of these kernels' device, which by default is the CPU."""
    probe = MemoryProbe(kernels or select_kernels("cpu", "auto", torch.float32))
    for _ in range(3):  # The first compiles.
        probe.measure()
    return probe.bytes_per_s


if __name__ == "__main__":
    print(f"{peak_flop_per_s() / 1e9:.0f} GFLOP/s, {peak_bytes_per_s() / 1e9:.1f} GB/s")
