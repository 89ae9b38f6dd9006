"""A machine with NVIDIA cards, as NVML and a given build of torch would show it."""

import platform
import warnings
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    uses_mig: bool = False
    is_allowed: bool = True  # A cgroup may keep it from this process.


V100 = Card("Tesla V100", (7, 0))
T4 = Card("Tesla T4", (7, 5))
L4 = Card("NVIDIA L4", (8, 9))
H100 = Card("NVIDIA H100", (9, 0))
B200 = Card("NVIDIA B200", (10, 0))

CPU_BUILD = (None, "")
CU126 = ("12.6", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90")
CU130 = ("13.0", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120")
_CUDA_OF_DRIVER = {470: 11040, 535: 12020, 570: 12080, 580: 13000}


def pretend(monkeypatch, build, driver, cards, cuda_sees=None, complaint=None):
    """CUDA shows `cuda_sees`, which by default is all of NVML's `cards`, or none if the driver is too old."""
    cuda, architectures = build
    if cuda_sees is None:
        cuda_sees = cards if cuda and int(float(cuda)) <= _CUDA_OF_DRIVER[driver] // 1000 else []

    def is_available():
        if complaint:
            warnings.warn(complaint, stacklevel=1)
        return bool(cuda_sees)

    def properties(number):
        name, (major, minor), *_ = cuda_sees[number]
        return SimpleNamespace(name=name, major=major, minor=minor, total_memory=32 << 30)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0+any"))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cuda_sees))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    _pretend_nvml(monkeypatch, driver, cards)


def _pretend_nvml(monkeypatch, driver, cards):
    nvml = pytest.importorskip("pynvml")

    def handle(index):
        if not cards[index].is_allowed:
            raise nvml.NVMLError(nvml.NVML_ERROR_NO_PERMISSION)
        return index

    def mig_mode(index):
        if cards[index].capability < (8, 0):
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        return [int(cards[index].uses_mig)] * 2

    for name, function in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: f"{driver}.1",
        "SystemGetCudaDriverVersion": lambda: _CUDA_OF_DRIVER[driver],
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": handle,
        "DeviceGetMigMode": mig_mode,
        "DeviceGetName": lambda index: cards[index].name,
        "DeviceGetUUID": lambda index: f"GPU-{index}abc",
        "DeviceGetCudaComputeCapability": lambda index: cards[index].capability,
    }.items():
        monkeypatch.setattr(nvml, f"nvml{name}", function)
