"""A service that runs out of memory as it starts says so in one line. The card is made up, and the host is real."""

import os
import signal
from unittest.mock import Mock

import pytest
import torch

from support.decoders import open_folder
from support.made_up_cards import CU126, V100, pretend
from triptych_cli import children
from triptych_common.errors import StartupError
from triptych_common.settings import GIB, EncoderSettings, LlmSettings
from triptych_encoder import server as encoder_server
from triptych_llm import loading
from triptych_llm import server as llm_server
from triptych_llm.worker import loader, stages

ALLOCATORS_ERROR = torch.OutOfMemoryError(
    "CUDA out of memory. Tried to allocate 260.00 MiB. GPU 0 has a total capacity of 32.00 GiB of which 128.00 MiB is "
    "free. Including non-PyTorch memory, this process has 20.40 GiB memory in use."
)


@pytest.fixture
def card(monkeypatch):
    pretend(monkeypatch, CU126, 535, [V100])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 20 * GIB)


async def refusal(server, settings, folder):
    with pytest.raises(StartupError) as caught:
        async with server.running(settings, open_folder(folder)[0]):
            pass
    return str(caught.value)


def test_the_figures_of_a_card(card):
    assert stages.KV_CACHE.explain(ALLOCATORS_ERROR) == (
        "cuda:0 (Tesla V100) ran out of memory while allocating the KV cache: 260 MiB more was needed, and of its "
        "32 GiB this service's tensors hold 20 GiB, CUDA and other processes hold 11.88 GiB, and 128 MiB is free; "
        "try a lower --kv-cache-memory or --gpu-memory-utilization"
    )


@pytest.mark.parametrize(
    ("error", "place"),
    [
        (torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported later"), "cuda:0"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "cuda:0"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "cuda:0"),
        (RuntimeError("unable to mmap 4096 bytes from file <model>: Cannot allocate memory (12)"), "this machine"),
        (OSError(12, "Cannot allocate memory"), "this machine"),
        (MemoryError(), "this machine"),
    ],
)
def test_other_libraries_say_it_in_other_ways(card, error, place):
    assert stages.WEIGHTS.explain(error).startswith(place)


def test_any_other_error_passes():
    with pytest.raises(RuntimeError, match="illegal memory access"), stages.WEIGHTS.explaining():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def test_torchs_allocator_on_the_host():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert "1024 PiB more was needed" in stages.WEIGHTS.explain(caught.value)


async def test_a_kv_cache_that_the_host_cannot_hold(tiny_llama):
    line = await refusal(llm_server, LlmSettings(device="cpu", port=0, kv_cache_memory=1 << 60), tiny_llama)
    assert line.startswith("this machine ran out of memory while allocating the KV cache: ")
    assert "PiB more was needed" in line and line.endswith("try a lower --kv-cache-memory")


@pytest.mark.parametrize(
    ("module", "function", "flag"),
    [
        (loader, "load_decoder", "--quantization int8"),
        (loader, "count_kv_bytes", "--max-num-batched-tokens"),
        (loading, "run_smallest_step", "--enforce-eager"),
        (loading, "profile", "--gpu-memory-utilization"),
    ],
)
async def test_each_stage_of_the_llm_service(card, monkeypatch, tiny_llama, module, function, flag):
    monkeypatch.setattr(loading, "run_smallest_step", Mock())
    monkeypatch.setattr(module, function, Mock(side_effect=ALLOCATORS_ERROR))
    assert flag in await refusal(llm_server, LlmSettings(device="cpu", port=0, kv_cache_memory=1 << 20), tiny_llama)


@pytest.mark.parametrize(
    ("failing", "doing"), [("load_tower", "loading"), ("warm_up", "warming up"), ("measure", "warming up")]
)
async def test_each_stage_of_the_encoder(card, monkeypatch, tiny_vlm, failing, doing):
    calls = Mock()
    calls.load_tower.return_value.warm_up = calls.warm_up
    getattr(calls, failing).side_effect = ALLOCATORS_ERROR
    monkeypatch.setattr(encoder_server, "load_tower", calls.load_tower)
    monkeypatch.setattr(encoder_server, "measure_seconds_per_token", calls.measure)
    line = await refusal(encoder_server, EncoderSettings(device="cpu", port=0), tiny_vlm)
    assert f"ran out of memory while {doing} the encoder" in line and "--encoder-device" in line


def test_a_service_that_is_killed_as_it_starts(monkeypatch):
    monkeypatch.setattr(children, "most_memory_bytes", lambda: 4 * GIB)
    services = children.Children(drain_s=0)
    services.start("llm", {})
    os.kill(services._children[0].process.pid, signal.SIGKILL)
    with pytest.raises(StartupError, match=r"killed by SIGKILL as it started, .* memory runs out: there is 4 GiB here"):
        services.wait_until(lambda: False)
