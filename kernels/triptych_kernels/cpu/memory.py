"""Memory for packed weights and the KV cache."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

from triptych_kernels.interface import CannotLoad

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 64 << 20


class Arena:
    """Hands out tensors from huge pages. A decode step reads far more memory than the TLB covers.

    The system gives a page only when it is first written, so an unused part of the KV cache costs nothing.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            try:
                slab = mmap.mmap(-1, max(size, _SLAB_BYTES) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            except OSError:
                raise CannotLoad("this machine has too little memory for the weights and the KV cache") from None
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # The kernel may be built without them.
                    slab.madvise(mmap.MADV_HUGEPAGE)
            whole = torch.frombuffer(slab, dtype=torch.uint8)
            self._free = whole[-whole.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)
