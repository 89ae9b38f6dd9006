"""The backend under test, and the verdict on one of its kernels."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from triptych_kernels.checks.attention import DenseAttentionCheck
from triptych_kernels.checks.check import Check
from triptych_kernels.checks.isolation import Failure, Workers
from triptych_kernels.interface import Kernels
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.rounding import Rounding
from triptych_kernels.selection import select_kernels

# Of `relative_error`. Each is at least twice what rounding to that type gives in the worst of the checks.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2, torch.float8_e4m3fn: 0.15}
_ROUNDED_TOLERANCE = 0.1


class Verdict(NamedTuple):
    passed: bool
    reason: str

    @classmethod
    def of(cls, error: float, tolerance: float) -> "Verdict":
        passed = error <= tolerance
        return cls(passed, f"error {error:.1e}" + ("" if passed else f", where {tolerance:g} is allowed"))


@dataclass(frozen=True)
class Backend:
    """The arguments of `select_kernels`, with which another process can build the same backend."""

    device: str
    dtype_name: str = "auto"
    checkpoint_dtype: torch.dtype | None = None
    quantization: str | None = None
    max_threads: int | None = None
    overflows_float16: bool = False
    kv_dtype_name: str = "auto"
    activations: Rounding | None = None

    def build(self) -> Kernels:
        return select_kernels(**vars(self))

    @torch.inference_mode()
    def verify(self, check: Check) -> Verdict:
        """Compares it with the twin in float32 on the CPU, which rounds weights and the cache as the backend does."""
        kernels = built(self)
        kv_dtype = None if kernels.kv_dtype == kernels.dtype else kernels.kv_dtype
        twin = ReferenceKernels(torch.device("cpu"), torch.float32, self.quantization == "int8", kv_dtype)
        return Verdict.of(check.error(kernels, twin), self._tolerance(check, kernels))

    def flags_for(self, check: Check) -> Iterator[str]:
        """Those that choose another kernel for it."""
        if check.multiplies and self.quantization == "int8" and not isinstance(check, DenseAttentionCheck):
            yield "--quantization int8"
        if check.multiplies and self.activations:
            yield f"--activations {self.activations}"
        if check.caches and self.kv_dtype_name != "auto":
            yield f"--kv-cache-dtype {self.kv_dtype_name}"

    def _tolerance(self, check: Check, kernels: Kernels) -> float:
        tolerances = [_TOLERANCES[torch.float32 if check.in_float32 else kernels.dtype]]
        if check.caches:  # A key that is nearly halfway between two values may be rounded to either.
            tolerances.append(_TOLERANCES[kernels.kv_dtype])
        if check.multiplies and self.dtype_name != "auto":
            tolerances.append(_TOLERANCES[getattr(torch, self.dtype_name)])
        if check.multiplies and self.activations and kernels.name == "cpu":
            tolerances.append(_ROUNDED_TOLERANCE)
        return max(tolerances)


@functools.lru_cache(maxsize=1)  # Building a backend also makes its card the current one.
def built(backend: Backend) -> Kernels:
    return backend.build()


def verify_apart(workers: Workers, checks: Sequence[tuple[Backend, Check]]) -> Iterator[tuple[bool, str]]:
    """For each, whether it passed, and a line that says what it is and how it went."""
    results = workers.map(functools.partial(backend.verify, check) for backend, check in checks)
    for (backend, check), result in zip(checks, results, strict=True):
        passed, reason = Verdict(False, result.message) if isinstance(result, Failure) else result
        yield passed, f"{check.kernel:19}{', '.join([str(check), *backend.flags_for(check)])}: {reason}"
