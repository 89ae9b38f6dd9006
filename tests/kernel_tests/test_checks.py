"""The checks that `triptych doctor` runs: they reach every kernel, catch a wrong one, and allow for rounding."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from support import broken_kernels
from support.backends import CPU, TWIN, make_kernels
from support.broken_kernels import Tampered
from triptych_kernels import Kernels, PagedAttention
from triptych_kernels.checks.backend import Backend
from triptych_kernels.checks.catalogue import CHECKS, FUSED, every_kernel
from triptych_kernels.checks.check import relative_error
from triptych_kernels.checks.isolation import Failure, Workers
from triptych_kernels.checks.matmuls import LinearCheck
from triptych_kernels.checks.matrix import Matrix
from triptych_kernels.low_rank import AdapterBank
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.selection import KV_DTYPES

COMPUTE_NOTHING = {"place", "place_table", "upload", "share_cores", "new_cache", "new_state", "finish"}
REPLANS = {"replan", "replan_recurrent"}
OPERATIONS = {
    name
    for interface in (Kernels, PagedAttention, AdapterBank)
    for name, member in vars(interface).items()
    if callable(member) and not name.startswith("_")
} - COMPUTE_NOTHING


@dataclass(frozen=True)
class Given(Backend):
    """Any backend, in this process."""

    kernels: object = None

    def build(self):
        return self.kernels


def passes(kernels, check):
    return Given("cpu", kernels=kernels).verify(check).passed


@functools.cache
def operations_of(check):
    used = set()
    assert passes(Tampered(TWIN, None, used), check)
    return used


@pytest.mark.parametrize("operation", sorted(OPERATIONS - REPLANS))
def test_each_operation_of_the_interface_has_a_check_that_catches_it_broken(operation):
    checks = (check for check in (FUSED, *CHECKS[::-1]) if operation in operations_of(check))
    own = (check for check in checks if (check is FUSED) == (operation == "fuse"))  # Only a CPU runs that one.
    assert any(not passes(Tampered(TWIN, operation, set()), check) for check in own)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["attention", "Gated DeltaNet", "adapters"])
def test_a_graph_that_keeps_its_old_plan_is_caught(kernel):
    kernels = make_kernels("interpreted-float16")
    check = next(check for check in CHECKS if check.kernel == kernel)
    operation = "replan_recurrent" if kernel == "Gated DeltaNet" else "replan"
    assert not passes(Tampered(kernels, operation, set()), check)


def test_one_wrong_output_of_a_wide_layer_is_caught():
    check = LinearCheck(Matrix(2 * 2500, 8), "swiglu", biased=True)  # The twin computes only some of its rows.
    assert passes(TWIN, check) and not passes(Tampered(TWIN, "linear", set()), check)
    expected = torch.ones(2, 150_000)
    for wrong in (0, torch.nan):
        assert relative_error(expected.index_fill(1, torch.tensor([77]), wrong), expected) > 0.1


def test_a_lone_output_that_is_near_zero_may_be_rounded():
    """As the gate of a shared expert is. In 16 bits the weights' own rounding is then far more than the result."""
    assert passes(ReferenceKernels(CPU, torch.bfloat16), LinearCheck(Matrix(1, 256, torch.float32)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_backend_of_old_cards_passes_in_16_bits(dtype):
    @dataclass(frozen=True)
    class Narrow(Backend):
        def build(self):
            return ReferenceKernels(CPU, dtype, self.quantization == "int8", KV_DTYPES[self.kv_dtype_name])

    assert [check for backend, check in every_kernel(Narrow("cpu")) if not backend.verify(check).passed] == []


@pytest.mark.slow
def test_every_triton_kernel_is_launched(monkeypatch):
    triton = pytest.importorskip("triton")
    from triptych_kernels.cuda import backend

    launched = set()
    monkeypatch.setattr(
        triton.runtime.KernelInterface, "__getitem__", lambda kernel, _: lambda *_, **__: launched.add(kernel.__name__)
    )
    kernels = backend.TritonKernels(CPU, torch.bfloat16)
    for check in CHECKS:
        if check.kernel == "router":  # Its check would index by what the kernel has not written.
            monkeypatch.setattr(torch.Tensor, "scatter_", lambda tensor, *_: tensor)
        list(check.run(kernels))
    source = "".join(file.read_text() for file in Path(backend.__file__).parent.glob("*.py"))
    jitted = set(re.findall(r"@triton\.jit[^@]*?\ndef (\w+)", source))
    assert launched == jitted & set(re.findall(r"(?:^\s+|\w\.)(\w+)\[.*(?:\]\(|\]$)", source, re.MULTILINE))
    assert len(launched) > 20


@pytest.mark.slow
def test_the_fused_check_runs_every_operation_of_the_loop(monkeypatch):
    kernels = make_kernels("cpu")
    from triptych_kernels.cpu import fused_loop

    codes = set()
    monkeypatch.setattr(fused_loop, "run", lambda operations, *_: codes.update(operations["code"].tolist()))
    assert not passes(kernels, FUSED)
    assert codes == set(range(max(codes) + 1)) >= {fused_loop.NATIVE, fused_loop.RECUR, fused_loop.LOW_RANK}


@pytest.mark.slow
def test_a_worker_is_kept_until_a_job_fails_or_hangs():
    with Workers(timeout_s=60) as workers:
        first, second, failure, third = workers.map([os.getpid, os.getpid, functools.partial(int, "x"), os.getpid])
    assert first == second != third and failure.message.startswith("ValueError: invalid literal")
    with Workers(timeout_s=0.1) as workers:
        assert list(workers.map([broken_kernels.hang])) == [Failure("no result after 0.1 s")]
    with pytest.raises(ProcessLookupError):
        os.kill(third, 0)
