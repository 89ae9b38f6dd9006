"""Chooses a backend for a device by what the device can do."""

import importlib.util
import logging
from collections.abc import Sequence

import torch

from triptych_kernels.driver import why_unusable
from triptych_kernels.interface import CannotLoad, Kernels
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.rounding import Rounding

logger = logging.getLogger(__name__)

AMPERE = (8, 0)  # The first cards with bfloat16, and the oldest that Triton supports.
ADA = (8, 9)  # The first on which Triton has FP8.

KV_DTYPES = {"auto": None, "float16": torch.float16, "bfloat16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
"""By --kv-cache-dtype. None is the type of the activations."""


def card_dtype(
    dtype_name: str, checkpoint_dtype: torch.dtype | None, card: str, modern: bool, overflows_float16: bool
) -> torch.dtype:
    """The type that a card computes in. "auto" is the checkpoint's 16-bit type, where card and model allow that."""
    if dtype_name == "auto" and overflows_float16:
        return torch.bfloat16 if modern else torch.float32
    if dtype_name == "auto":
        return torch.bfloat16 if modern and checkpoint_dtype != torch.float16 else torch.float16
    if dtype_name == "bfloat16" and not modern:
        raise CannotLoad(f"{card} has no bfloat16; use --dtype {'float32' if overflows_float16 else 'float16'}")
    if dtype_name == "float16" and overflows_float16:
        raise CannotLoad(
            f"this model's activations overflow float16; use --dtype {'bfloat16' if modern else 'float32'}"
        )
    dtype: torch.dtype = getattr(torch, dtype_name)
    return dtype


def holds_fp8(capability: tuple[int, int]) -> bool:
    """Whether a card's KV cache can be FP8. Before Ampere, torch converts it."""
    return not AMPERE <= capability < ADA


def check_kv_dtype(kv_dtype_name: str, card: str, capability: tuple[int, int]) -> None:
    if kv_dtype_name == "fp8" and not holds_fp8(capability):
        raise CannotLoad(f"Triton has no FP8 on an Ampere card, which {card} is; leave out --kv-cache-dtype fp8")


def uses_triton(capability: tuple[int, int]) -> bool:
    """Whether a card runs the Triton kernels. Any other runs their twins."""
    return capability >= AMPERE and importlib.util.find_spec("triton") is not None


def check_cards(numbers: Sequence[int]) -> None:
    """Raises CannotLoad if the cards `cuda:N` are there, but this torch or its Triton could not use them."""
    if reason := why_unusable(numbers):
        raise CannotLoad(reason)
    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    if any(uses_triton(torch.cuda.get_device_capability(number)) for number in numbers if number < count):
        from triptych_kernels.cuda.toolchain import check_toolchain

        check_toolchain()


def select_kernels(
    device: str,
    dtype_name: str,
    checkpoint_dtype: torch.dtype | None,
    quantization: str | None = None,
    max_threads: int | None = None,
    overflows_float16: bool = False,
    kv_dtype_name: str = "auto",
    activations: Rounding | None = None,
) -> Kernels:
    """`device` is "auto", "cpu", "cuda" or "cuda:N". The dtype "auto" follows the checkpoint."""
    int8 = quantization == "int8"
    kv_dtype = KV_DTYPES[kv_dtype_name]
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        from triptych_kernels.cpu.backend import CpuKernels
        from triptych_kernels.cpu.dot_choice import choose_dot, try_out

        weight_dtype = None if dtype_name == "auto" else getattr(torch, dtype_name)
        dot = choose_dot(activations) if activations else None
        kernels = CpuKernels(weight_dtype, int8, max_threads, kv_dtype, dot)
        if dot:
            try_out(dot)
        return kernels

    if activations:
        logger.warning("--activations %s has no effect on a GPU, which computes in --dtype", activations)
    gpu = torch.device("cuda", int(device.partition(":")[2] or 0))
    if gpu.index >= torch.cuda.device_count():
        raise CannotLoad(f"cannot use {device}: torch sees {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(gpu)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each size of image.
    card, capability = torch.cuda.get_device_name(gpu), torch.cuda.get_device_capability(gpu)
    dtype = card_dtype(dtype_name, checkpoint_dtype, card, capability >= AMPERE, overflows_float16)
    check_kv_dtype(kv_dtype_name, card, capability)
    if not uses_triton(capability):
        return ReferenceKernels(gpu, dtype, int8, kv_dtype)

    from triptych_kernels.cuda.backend import TritonKernels
    from triptych_kernels.cuda.disk_cache import ensure_writable_cache

    ensure_writable_cache()
    return TritonKernels(gpu, dtype, int8, kv_dtype)
