"""Turns the many ways of running out of memory while a model loads into one line with figures and advice."""

import contextlib
import errno
import re
import resource
from collections.abc import Iterator
from typing import NamedTuple

import torch

from triptych_kernels.interface import CannotLoad

# Only torch's allocator of card memory has an exception of its own. CUDA, Triton and NCCL say the first of these.
_ON_CARD = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_\w*ALLOC\w*_FAILED")
_ON_HOST = re.compile(r"DefaultCPUAllocator|Cannot allocate memory|std::bad_alloc")
_WANTED = re.compile(r"(?:allocate|mmap) ([\d.]+) (bytes|[KMGTP]iB)")
_FREE = re.compile(r"of which ([\d.]+) (bytes|[KMGTP]iB) is free")
_UNITS = {"PiB": 1 << 50, "TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "bytes": 1}


class LoadingStage(NamedTuple):
    """A part of a service's start, and what to try if memory runs out in it."""

    doing: str
    card_advice: str
    host_advice: str

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Raises CannotLoad if memory runs out in the block. Use it on the thread that has chosen the card."""
        try:
            yield
        except Exception as error:
            if line := self.explain(error):
                raise CannotLoad(line) from None
            raise

    def explain(self, error: Exception) -> str | None:
        """None for any other error."""
        text = str(error)
        if _is_on_host(error):
            place, figures, advice = "this machine", _host_figures(), self.host_advice
        elif isinstance(error, RuntimeError) and _ON_CARD.search(text):
            card = torch.cuda.current_device()
            place = f"cuda:{card} ({torch.cuda.get_device_name(card)})"
            figures, advice = _card_figures(card, _bytes_in(text, _FREE)), self.card_advice
        else:
            return None
        if wanted_bytes := _bytes_in(text, _WANTED):
            figures = f"{_amount(wanted_bytes)} more was needed, and {figures}"
        return f"{place} ran out of memory while {self.doing}: {figures}; try {advice}"


def _is_on_host(error: Exception) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_ON_HOST.search(str(error))))


def _card_figures(card: int, free_bytes: float | None) -> str:
    """It asks nothing that needs a context, for which there may have been no room."""
    total_bytes = torch.cuda.get_device_properties(card).total_memory
    own_bytes = torch.cuda.memory_reserved(card)
    figures = f"of its {_amount(total_bytes)} this service's tensors hold {_amount(own_bytes)}"
    if free_bytes is None:
        return f"{figures} (nvidia-smi shows what other processes hold)"
    others_bytes = max(0, total_bytes - own_bytes - free_bytes)
    return f"{figures}, CUDA and other processes hold {_amount(others_bytes)}, and {_amount(free_bytes)} is free"


def _host_figures() -> str:
    import psutil

    memory = psutil.virtual_memory()
    figures = f"of its {_amount(memory.total)} this service holds {_amount(psutil.Process().memory_info().rss)}"
    figures += f" and {_amount(memory.available)} is free"
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    return figures if limit_bytes == resource.RLIM_INFINITY else f"{figures}, but ulimit -v is {_amount(limit_bytes)}"


def _bytes_in(text: str, pattern: re.Pattern[str]) -> float | None:
    return float(match[1]) * _UNITS[match[2]] if (match := pattern.search(text)) else None


def _amount(size_bytes: float) -> str:
    name = next((name for name, unit in _UNITS.items() if size_bytes >= unit), "bytes")
    return f"{size_bytes / _UNITS[name]:.4g} {name}"
