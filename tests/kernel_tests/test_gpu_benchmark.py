"""The parts of benchmarks/gpu.py that its run under the interpreter does not show: failures, and what is skipped."""

import importlib
from pathlib import Path

import pytest
import torch

from support.backends import CPU, TWIN
from triptych_kernels.reference import ReferenceKernels

pytestmark = pytest.mark.slow


@pytest.fixture
def benchmark(monkeypatch):
    """A function that imports one of its modules."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def backend_of(benchmark, kernels):
    class Given(benchmark("gpu_timing").Backend):
        def build(self):
            return kernels

    return Given("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"], ids=["tower", "decoder"])
def test_a_family_fails_if_its_tower_or_its_decoder_is_wrong(benchmark, dtype, norm):
    kernels = ReferenceKernels(CPU, dtype)
    verify = benchmark("gpu_families").verify
    assert verify("smolvlm", [backend_of(benchmark, kernels)])[0] is True
    setattr(kernels, norm, lambda x, *_: x.clone())
    assert verify("smolvlm", [backend_of(benchmark, kernels)])[0] is False


def test_a_family_that_needs_a_missing_library_is_skipped(benchmark, monkeypatch):
    families = benchmark("gpu_families")
    monkeypatch.setattr(families.tiny, "write", lambda *_: importlib.import_module("librosa_of_another_name"))
    assert families.verify("whisper", []) == (None, "it needs librosa_of_another_name")


def test_a_failed_check_fails_its_part_once_the_rest_have_run(benchmark, monkeypatch, capsys):
    gpu = benchmark("gpu")
    outcomes = [(False, "first"), (None, "second"), (True, "third")]
    monkeypatch.setitem(gpu.PARTS, "kernels", lambda _: gpu.gpu_checks.report(outcomes, "checks"))
    assert not gpu.run_part("kernels", None)
    assert "third\nFAILED: checks: 1 FAILED, 1 skipped, 1 ok" in capsys.readouterr().out


def test_an_old_card_times_its_own_backend_and_says_what_it_skips(benchmark, monkeypatch, capsys):
    gpu = benchmark("gpu")
    monkeypatch.setattr(benchmark("gpu_timing"), "Interpreted", lambda _: backend_of(benchmark, TWIN))
    bench = gpu.Bench(tiny=True, int8=False)
    assert all(gpu.run_part(name, bench) for name in ("attention", "delta-net", "matmuls", "experts", "steps"))
    printed = capsys.readouterr().out
    assert "decode 3 × 1 of 32" in printed and "skipped: whole steps beside transformers need" in printed
