"""Memory for packed weights, the KV cache and activations."""

import contextlib
import ctypes
import math
import mmap
import threading
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 64 << 20
_RECYCLED_BYTES = range(256 << 10, 64 << 20)
_MOST_SPARES = 8

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def _huge_pages(size: int) -> NDArray[np.uint8]:
    """The system gives a page only when it is first written."""
    slab = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            slab.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(slab, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE :]


class Arena:
    """Hands out tensors from huge pages. A decode step reads far more memory than the TLB covers."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            if _malloc_trim:  # The allocator would keep the copies through which the weights came: a gigabyte at 2B.
                _malloc_trim(0)
            try:
                self._free = torch.from_numpy(_huge_pages(max(size, _SLAB_BYTES)))
            except OSError:
                raise MemoryError(f"cannot allocate {size} bytes") from None
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)


class _Spares(threading.local):
    def __init__(self) -> None:
        self.slabs: list[NDArray[np.uint8]] = []


_spares = _Spares()


def activations(*shape: int) -> NDArray[np.float32]:
    """Uninitialised. A large array's memory is used again, since fresh pages would cost a tower a tenth of its time."""
    size = 4 * math.prod(shape)
    if size not in _RECYCLED_BYTES:
        return np.empty(shape, np.float32)
    slabs = _spares.slabs
    fitting = [(len(slab), index) for index, slab in enumerate(slabs) if len(slab) >= size]
    slab = slabs.pop(min(fitting)[1]) if fitting else _huge_pages(size)
    del slabs[:-_MOST_SPARES]
    owner = np.frombuffer(slab.data, np.float32, size // 4)  # Every view of it keeps this very object alive.
    weakref.finalize(owner, slabs.append, slab)
    return owner.reshape(shape)
