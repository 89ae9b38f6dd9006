"""How a device would run a model: with which kernels, and in which types."""

from typing import NamedTuple

import torch

from triptych_common.errors import as_startup_error
from triptych_common.models.families import Family
from triptych_common.settings import LlmSettings
from triptych_kernels import CannotLoad
from triptych_kernels.selection import AMPERE, card_dtype, check_kv_dtype, holds_fp8


class Backend(NamedTuple):
    """What `select_kernels` would choose."""

    name: str
    dtype: torch.dtype  # Of activations.
    weight_dtype: torch.dtype  # Of weights that are not quantized.
    table_dtype: torch.dtype  # A decoder's embedding tables are never wider than they are stored.
    holds_fp8: bool = True  # In its KV cache.


def cpu_backend(dtype_name: str, stored: torch.dtype) -> Backend:
    """A CPU never widens a weight."""
    weight_dtype = stored if dtype_name in ("auto", "float32") else getattr(torch, dtype_name)
    return Backend("cpu", torch.float32, weight_dtype, stored)


def card_backend(
    settings: LlmSettings, stored: torch.dtype, family: Family, name: str, capability: tuple[int, int]
) -> Backend:
    modern = capability >= AMPERE
    with as_startup_error(CannotLoad):
        dtype = card_dtype(settings.dtype, stored, name, modern, family.overflows_float16)
        check_kv_dtype(settings.kv_cache_dtype, name, capability)
    return Backend("triton" if modern else "reference", dtype, dtype, stored, holds_fp8(capability))
