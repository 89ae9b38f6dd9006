"""Every backend that this machine can run, as pytest parameters."""

import pytest
import torch

from triptych_kernels.reference import ReferenceKernels

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}
TWIN = ReferenceKernels(CPU, torch.float32)


def backends(slow=(), without=None):
    """Every backend as a pytest parameter. Those whose names start with `slow` are left to `make test-slow`."""
    # The interpreter's bfloat16 products are wrong, so only a GPU checks that type.
    without_gpu = [name for name in ("cpu", "interpreted-float32", "interpreted-float16") if name != without]
    return [
        *(pytest.param(name, marks=pytest.mark.slow) if name.startswith(slow) else name for name in without_gpu),
        *(pytest.param(f"gpu-{dtype}", marks=pytest.mark.gpu) for dtype in ("float32", "float16", "bfloat16")),
    ]


BACKENDS = backends()
FALLBACK = pytest.param("fallback-float16", marks=pytest.mark.gpu)  # The twin on a card, as a V100 runs it.


def make_kernels(name, int8=False, kv_dtype=None):
    """The backend of a name in BACKENDS, or the twin for "reference-<dtype>". Skips the test if it cannot run here."""
    kind, _, dtype = name.partition("-")
    if kind in ("reference", "fallback"):
        return ReferenceKernels(
            CPU if kind == "reference" else torch.device("cuda"), getattr(torch, dtype), int8, kv_dtype
        )
    if kind == "cpu":
        pytest.importorskip("numba")
        from triptych_kernels.cpu.backend import CpuKernels

        return CpuKernels(int8=int8, kv_dtype=kv_dtype)
    pytest.importorskip("triton")
    if kind == "interpreted" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    from triptych_kernels.cuda.backend import TritonKernels

    return TritonKernels(torch.device("cuda") if kind == "gpu" else CPU, getattr(torch, dtype), int8, kv_dtype)


def assert_close(actual, expected, dtype, slack=1):
    """Compares within the tolerance of the dtype that `actual` was computed in."""
    tolerance = TOLERANCES[dtype] * slack
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=tolerance, rtol=tolerance)
