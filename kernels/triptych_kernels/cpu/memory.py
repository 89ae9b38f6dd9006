"""Memory for packed weights."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 64 << 20


class WeightArena:
    """Hands out tensors from huge pages. A decode step reads every weight, far more than the TLB covers."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # The kernel may be built without them.
                    slab.madvise(mmap.MADV_HUGEPAGE)
            whole = torch.frombuffer(slab, dtype=torch.uint8)
            self._free = whole[-whole.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)
