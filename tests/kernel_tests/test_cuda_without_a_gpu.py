"""What can be checked of the CUDA path with no card: which backend is chosen, and that its benchmark runs."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from triptych_kernels import CannotLoad, select_kernels


@pytest.mark.slow
def test_the_benchmark_for_a_card_runs_under_the_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "gpu.py", "--tiny"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.fixture
def pretend_card(monkeypatch):
    """A function that makes torch report one card of that compute capability."""

    def pretend(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "The card")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=80))

    return pretend


def test_a_v100_runs_the_twin_in_float16(pretend_card):
    pretend_card((7, 0))
    kernels = select_kernels("auto", "auto", torch.bfloat16)
    assert (kernels.name, kernels.dtype, kernels.device.type) == ("reference", torch.float16, "cuda")
    with pytest.raises(CannotLoad, match="--dtype float16"):
        select_kernels("cuda", "bfloat16", torch.bfloat16)


@pytest.mark.parametrize(("capability", "wider"), [((7, 0), "float32"), ((9, 0), "bfloat16")])
def test_a_model_that_overflows_float16_never_gets_it(pretend_card, capability, wider):
    pretend_card(capability)
    assert select_kernels("cuda", "auto", torch.float16, overflows_float16=True).dtype == getattr(torch, wider)
    with pytest.raises(CannotLoad, match=f"overflow float16; use --dtype {wider}"):
        select_kernels("cuda", "float16", torch.bfloat16, overflows_float16=True)


def test_an_fp8_cache_needs_a_card_that_has_the_type(pretend_card):
    pytest.importorskip("triton")
    for capability in ((7, 0), (8, 9)):
        pretend_card(capability)
        assert select_kernels("cuda", "auto", None, kv_dtype_name="fp8").kv_dtype == torch.float8_e4m3fn
    pretend_card((8, 6))
    with pytest.raises(CannotLoad, match="leave out --kv-cache-dtype fp8"):
        select_kernels("cuda", "auto", None, kv_dtype_name="fp8")


def test_a_newer_card_runs_triton_in_the_checkpoints_type(pretend_card):
    pytest.importorskip("triton")
    pretend_card((9, 0))
    for dtype in (torch.bfloat16, torch.float16):
        kernels = select_kernels("cuda", "auto", dtype)
        assert (kernels.name, kernels.dtype) == ("triton", dtype)
    with pytest.raises(CannotLoad, match="sees 1 CUDA"):
        select_kernels("cuda:1", "auto", None)
