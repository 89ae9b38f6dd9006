"""Private. Tensors in, tensors out: CPU, CUDA and reference kernels behind one interface."""

from triptych_kernels.interface import (
    PAGE,
    Activation,
    CannotLoad,
    Heads,
    Kernels,
    KvCache,
    Linear,
    PagedAttention,
    PagedBatch,
)
from triptych_kernels.selection import select_kernels

__all__ = [
    "PAGE",
    "Activation",
    "CannotLoad",
    "Heads",
    "Kernels",
    "KvCache",
    "Linear",
    "PagedAttention",
    "PagedBatch",
    "select_kernels",
]
