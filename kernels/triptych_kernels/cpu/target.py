"""The CPU that kernels are compiled for, and how they are compiled."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite.binding import get_host_cpu_name
from numba.core.ccallback import CFunc
from numba.core.codegen import get_host_cpu_features

from triptych_kernels.cpu.disk_cache import CacheFolder
from triptych_kernels.packed_weight import SHORTEST_RUN
from triptych_kernels.paged_batch import PAGE

Function = TypeVar("Function", bound=Callable[..., Any])

_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
_NAME = numba.config.CPU_NAME or get_host_cpu_name()


def has(feature: str) -> bool:
    return f"+{feature}" in _FEATURES.split(",")


# A tile's sums must fit in registers beside its operands. AVX-512 has 32 registers of 16 floats, AVX2 has
# 16 of 8 and NEON 32 of 4. The variable lets tests run AVX-512's shapes on any CPU.
_WIDE = has("avx512f") or os.environ.get("_TRIPTYCH_WIDE_TILES") == "1"
TILE_ROWS = 6
TILE_VECTORS = 4 if _WIDE else 1  # Of 16 floats.
STRIP = 32 if _WIDE else 16  # Outputs whose weights lie side by side: in bfloat16, one register.

# x86 without F16C would call a runtime library for each float16, and the JIT has none.
READS_FLOAT16 = has("f16c") or has("neon") or has("fp-armv8")
IS_ZEN = _NAME.startswith("znver")

# AMD's Zen multiplies subnormal floats at full speed. Intel's cores take over a hundred cycles for each.
FAST_SUBNORMALS = IS_ZEN

_CACHE = CacheFolder(f"{_WIDE},{SHORTEST_RUN},{PAGE}")
HELPER_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


def helper(function: Function) -> Function:
    """Compiles a function that only kernels call."""
    return cast(Function, numba.njit(**HELPER_OPTIONS)(function))


def kernel(function: Function) -> Function:
    """Compiles an entry point on first use and keeps it on disk. It runs threaded, without the GIL."""
    dispatcher = numba.njit(parallel=True, nogil=True, error_model="numpy")(function)
    dispatcher._cache = _CACHE.cache_of(function)
    return cast(Function, dispatcher)


@functools.cache
def native(function: Callable[..., None], *argument_types: Any) -> Any:
    """Compiles a function by itself and keeps it on disk. Kernels call its `address` with `simd.call`.

    A helper is compiled again into every kernel that uses it, which for a large one takes many seconds each time.
    """
    options = {"error_model": "numpy", "_nrt": False}
    callback: Any = CFunc(function, (argument_types, numba.void), locals={}, options=options)
    callback._cache = _CACHE.cache_of(function)
    callback.compile()
    return callback
