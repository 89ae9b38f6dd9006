"""Backends that are wrong on purpose. They are in a module that another process can import."""

import os
import signal
import time
from dataclasses import dataclass

import torch

from triptych_kernels import KvCache, RecurrentState
from triptych_kernels.checks.backend import Backend
from triptych_kernels.experts import Routing
from triptych_kernels.low_rank import AdapterPlan
from triptych_kernels.reference import ReferenceKernels

_GIVE_NOTHING = ("store", "replan", "replan_recurrent", "fuse", "penalize")


class Tampered:
    """A backend, or something that one made. `operation` gets one number wrong, or does nothing if it gives none."""

    def __init__(self, inner, operation, used, path=()):
        """The names of the operations that are called are added to `used`."""
        self._inner, self._operation, self._used, self._path = inner, operation, used, path

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        return Tampered(value, self._operation, self._used, (*self._path, name)) if callable(value) else value

    def __call__(self, *arguments, **options):
        self._used.update(self._path)
        is_broken = self._operation in self._path
        if is_broken and self._operation in _GIVE_NOTHING:
            return (lambda *_: None) if self._operation == "fuse" else None
        result = self._inner(*(each._inner if isinstance(each, Tampered) else each for each in arguments), **options)
        if isinstance(result, torch.Tensor | Routing):
            numbers = result.weights if isinstance(result, Routing) else result
            if is_broken and self._operation == "choose":
                numbers[-1] ^= 1
            elif is_broken:
                numbers[-1, -1] += numbers.abs().mean() / 10
            return result
        is_data = result is None or isinstance(result, KvCache | RecurrentState | AdapterPlan)
        return result if is_data else Tampered(result, self._operation, self._used, self._path)


class FaultyKernels(ReferenceKernels):
    """Its head norms crash the process, its gate raises, and its RMS norm forgets the epsilon."""

    def rms_norm_heads(self, x, weights, eps):
        os.kill(os.getpid(), signal.SIGSEGV)

    def sigmoid_gate(self, x, gates):
        raise RuntimeError(f"no {os.environ['HF_TOKEN']} at https://me:word@proxy\nin {os.path.expanduser('~/x')}")

    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, weight, 0)


@dataclass(frozen=True)
class FaultyBackend(Backend):
    def build(self):
        return FaultyKernels(torch.device("cpu"), torch.float32, self.quantization == "int8")


def hang():
    time.sleep(3600)
