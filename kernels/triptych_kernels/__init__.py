"""Private. Tensors in, tensors out: CPU, CUDA and reference kernels behind one interface."""

from triptych_kernels.interface import (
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
    Run,
)
from triptych_kernels.paged_batch import PAGE, PagedBatch, pages_of
from triptych_kernels.recurrent import NO_SLOT, DeltaHeads, DeltaWeights, RecurrentPlan, RecurrentState, StateBatch
from triptych_kernels.selection import select_kernels

__all__ = [
    "NO_SLOT",
    "PAGE",
    "Activation",
    "CannotLoad",
    "DeltaHeads",
    "DeltaWeights",
    "DenseAttention",
    "Heads",
    "Kernels",
    "KvCache",
    "Layer",
    "LayerSequence",
    "Linear",
    "PagedAttention",
    "PagedBatch",
    "RecurrentPlan",
    "RecurrentState",
    "Run",
    "StateBatch",
    "pages_of",
    "select_kernels",
]
