"""What a check is, the numbers that it runs on, and how its results are compared."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.interface import Kernels

_SPAN = 64  # Outputs over which an error is averaged. One that is wrong still stands out, in a row of any width.


class Check(ABC):
    """A kernel at one shape. It is a hashable record without tensors, and `str` gives the shape."""

    kernel: ClassVar[str]
    multiplies: ClassVar[bool] = False  # Whether a CPU's --activations and --dtype round its operands.
    caches: ClassVar[bool] = False  # Whether --kv-cache-dtype does.
    in_float32: ClassVar[bool] = False  # Whether it computes in that, whatever the backend's type.
    least_size: ClassVar[float] = 1e-6  # As for `relative_error`.

    @abstractmethod
    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        """Matrices of results, for inputs that are the same on every backend and every run."""

    def expected(self, twin: Kernels) -> Iterator[Tensor]:
        """What `run` should give."""
        return self.run(twin)

    def error(self, kernels: Kernels, twin: Kernels) -> float:
        pairs = zip(self.run(kernels), self.expected(twin), strict=True)
        return max(relative_error(actual, expected, self.least_size) for actual, expected in pairs)


class Draw:
    """Seeded random tensors on the CPU."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """By default of so few bits that no backend's type rounds them."""
        return torch.randn(shape, generator=self._generator).mul_(scale).to(dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def integers(self, end: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(end, shape, generator=self._generator, dtype=dtype)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator)

    def rotation(self, tokens: int, rotated_dim: int) -> Tensor:
        angles = self.uniform(tokens, rotated_dim // 2) * 2 * torch.pi
        return torch.hstack([angles.cos(), angles.sin()])


def relative_error(actual: Tensor, expected: Tensor, least_size: float = Check.least_size) -> float:
    """That of the worst span of a row, as a share of the largest of its size, the row's and `least_size`.

    Sizes are root mean squares, and NaN counts as infinite.
    """
    if actual.shape != expected.shape:
        raise ValueError(f"the result has the shape {list(actual.shape)}, and its twin's {list(expected.shape)}")
    expected = expected.cpu().float()
    sizes = torch.maximum(_mean_squares(expected), expected.square().mean(1, keepdim=True)).clamp_(min=least_size**2)
    errors = _mean_squares(actual.cpu().float() - expected) / sizes
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max().sqrt())


def _mean_squares(x: Tensor) -> Tensor:
    return functional.pad(x.square(), (0, -x.shape[1] % _SPAN)).unflatten(1, (-1, _SPAN)).sum(2) / min(_SPAN, len(x[0]))


def replayed(device: torch.device, work: Callable[[], Tensor], replan: Callable[[], None]) -> Tensor:
    """The result of `work` after `replan`. On a card it comes from a CUDA graph that was recorded before that."""
    if device.type != "cuda":
        replan()
        return work()
    work()  # It compiles the kernels, which a graph may not.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    replan()
    graph.replay()
    return result.clone()


def dtype_name(dtype: torch.dtype) -> str:
    """As the flags have it."""
    return "fp8" if dtype == torch.float8_e4m3fn else str(dtype).removeprefix("torch.")
