"""The plain PyTorch twin of every kernel, which runs on any device."""

from triptych_kernels.reference.backend import ACTIVATIONS, ReferenceKernels, TorchLinear

__all__ = ["ACTIVATIONS", "ReferenceKernels", "TorchLinear"]
