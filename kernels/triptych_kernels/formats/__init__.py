"""Reads the formats of quantized checkpoints. docs/quantization.md lists their tensors."""

from collections.abc import Sequence
from typing import Protocol

from triptych_kernels.formats.layouts import LAYOUTS, Scheme
from triptych_kernels.formats.matrix import StoredMatrix
from triptych_kernels.formats.tables import Module
from triptych_kernels.interface import CannotLoad
from triptych_kernels.tensors import FLOATS, Tensors

ACTIVATION_SCALES = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v", "kv") for what in ("scale", "zero_point")),
    *(".activation_scale", "_proj_activation_scale", ".input_global_scale", ".input_scale_ub", ".prob_scale"),
)
"""The ends of tensors' names that say how to round activations or the KV cache. Only an FP8 cache reads any."""


class Quantization(Protocol):
    """A checkpoint's quantization_config, as triptych_common parses it."""

    def possible_schemes(self, module: str) -> Sequence[Scheme]: ...


def is_quantized(tensors: Tensors, module: str) -> bool:
    if f"{module}.qweight" in tensors or f"{module}.weight_packed" in tensors:
        return True
    return f"{module}.weight" in tensors and tensors.dtype(f"{module}.weight") not in FLOATS


def open_matrix(tensors: Tensors, module: str, quantization: Quantization | None) -> StoredMatrix:
    """A quantized module's matrix. Raises CannotLoad unless its tensors fit a scheme of the config."""
    failures = []
    for scheme in quantization.possible_schemes(module) if quantization else ():
        try:
            return LAYOUTS[scheme.layout](Module(tensors, module), scheme)
        except CannotLoad as failure:
            failures.append(failure)
    if failures:
        raise CannotLoad(f"{failures[0]}, so {module} is not stored as the quantization_config says")
    raise CannotLoad(f"{module} is quantized, but the checkpoint has no quantization_config that says how")
