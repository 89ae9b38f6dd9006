"""Chooses a backend for a device by what the device can do."""

import importlib.util

import torch

from triptych_kernels.interface import CannotLoad, Kernels
from triptych_kernels.reference import ReferenceKernels

AMPERE = (8, 0)  # The first cards with bfloat16, and the oldest that Triton supports.


def select_kernels(
    device: str,
    dtype_name: str,
    checkpoint_dtype: torch.dtype | None,
    quantization: str | None = None,
    max_threads: int | None = None,
) -> Kernels:
    """`device` is "auto", "cpu", "cuda" or "cuda:N". The dtype "auto" follows the checkpoint."""
    dtype: torch.dtype | None = None if dtype_name == "auto" else getattr(torch, dtype_name)
    int8 = quantization == "int8"
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        from triptych_kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype, int8, max_threads)

    gpu = torch.device("cuda", int(device.partition(":")[2] or 0))
    if gpu.index >= torch.cuda.device_count():
        raise CannotLoad(f"cannot use {device}: torch sees {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(gpu)
    modern = torch.cuda.get_device_capability(gpu) >= AMPERE
    if dtype == torch.bfloat16 and not modern:
        raise CannotLoad(f"{torch.cuda.get_device_name(gpu)} has no bfloat16; use --dtype float16")
    if dtype is None:
        dtype = torch.bfloat16 if modern and checkpoint_dtype != torch.float16 else torch.float16
    if not modern or importlib.util.find_spec("triton") is None:
        return ReferenceKernels(gpu, dtype, int8)

    from triptych_kernels.cuda.backend import TritonKernels
    from triptych_kernels.cuda.disk_cache import ensure_writable_cache

    ensure_writable_cache()
    return TritonKernels(gpu, dtype, int8)
