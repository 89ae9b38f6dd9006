"""Private. Tensors in, tensors out: CPU, CUDA and reference kernels behind one interface."""

from triptych_kernels.interface import (
    PAGE,
    Activation,
    CannotLoad,
    DenseAttention,
    Heads,
    Kernels,
    KvCache,
    Layer,
    LayerSequence,
    Linear,
    PagedAttention,
    PagedBatch,
    Run,
    pages_of,
)
from triptych_kernels.selection import select_kernels

__all__ = [
    "PAGE",
    "Activation",
    "CannotLoad",
    "DenseAttention",
    "Heads",
    "Kernels",
    "KvCache",
    "Layer",
    "LayerSequence",
    "Linear",
    "PagedAttention",
    "PagedBatch",
    "Run",
    "pages_of",
    "select_kernels",
]
