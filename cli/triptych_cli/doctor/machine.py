"""The facts of this machine that a bug report needs."""

import contextlib
import os
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from triptych_common import VERSION
from triptych_common.cpus import most_memory_bytes, num_cores
from triptych_kernels.checks.backend import Backend, built
from triptych_kernels.checks.check import dtype_name
from triptych_kernels.driver import DriverMismatch, read_driver
from triptych_kernels.torch_builds import dotted, installed_build
from triptych_llm.serving.capacity.planning.advice import amount

_LIBRARIES = ("triton", "numba", "transformers")
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "CC", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")


def facts() -> Iterator[tuple[str, str]]:
    yield "triptych", f"{VERSION}, on Python {platform.python_version()} and {platform.platform()}"
    yield "libraries", ", ".join([str(installed_build()), *_versions()])
    instructions = torch.backends.cpu.get_cpu_capability()
    yield "CPU", f"{num_cores()} cores with {instructions}, {amount(most_memory_bytes())} of memory and swap"
    yield from _driver_and_cards()
    if variables := [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]:
        yield "variables", " ".join(variables)


def _versions() -> Iterator[str]:
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"


def _driver_and_cards() -> Iterator[tuple[str, str]]:
    try:
        driver = read_driver()
    except DriverMismatch as error:
        yield "driver", str(error)
        return
    yield "driver", f"{driver.version}, for CUDA {dotted(driver.cuda)}" if driver else "no NVIDIA driver answers"
    for card in driver.cards if driver else ():
        yield "card", f"{card.name}, compute capability {dotted(card.capability)}" + ", MIG" * card.uses_mig


def describe(backend: Backend) -> str:
    """It builds the backend, which on a card makes a CUDA context."""
    kernels = built(backend)
    text = f"{kernels.name} kernels in {dtype_name(kernels.dtype)}"
    if kernels.kv_dtype != kernels.dtype:
        text += f" with a KV cache of {dtype_name(kernels.kv_dtype)}"
    if kernels.device.type == "cpu":
        return f"{text}, on {kernels.threads} threads"
    free_bytes, total_bytes = torch.cuda.mem_get_info(kernels.device)
    card = f"{kernels.device} ({torch.cuda.get_device_name(kernels.device)})"
    return f"{text}, on {card}, with {amount(free_bytes)} free of {amount(total_bytes)}"
