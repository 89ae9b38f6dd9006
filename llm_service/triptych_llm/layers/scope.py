"""Where a layer's tensors come from, and where they go."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from triptych_kernels import CannotLoad, Heads, Kernels
from triptych_kernels.weights import Index, Weights

Adapter = Callable[[Tensor], Tensor]
"""Gives, for a linear layer's input, a term that is added to its output before the activation."""


@dataclass(frozen=True)
class TensorParallel:
    """This process's place among the ranks that share each layer. By default it is the only one."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = lambda tensor: tensor  # The sum over all ranks.

    def own_part(self, count: int, what: str) -> slice:
        """This rank's equal share of `count` things."""
        if count % self.size:
            raise CannotLoad(f"{count} {what} cannot be divided among {self.size} ranks")
        share = count // self.size
        return slice(self.rank * share, (self.rank + 1) * share)

    def own_heads(self, heads: Heads) -> Heads:
        own = self.own_part(heads.kv, "KV heads")
        kv = own.stop - own.start
        return Heads(kv * heads.group, kv, heads.dim)


ONE_RANK = TensorParallel()


@dataclass(frozen=True)
class Scope:
    """A module of a checkpoint, with all that is needed to load it. `scope / "mlp"` is a module within it."""

    weights: Weights
    kernels: Kernels
    parallel: TensorParallel = ONE_RANK
    # Asked once for each linear layer, with the modules that it joins and this rank's part of each.
    find_adapter: Callable[[Mapping[str, Index]], Adapter | None] = lambda parts: None
    name: str = ""

    def __truediv__(self, child: str | int) -> "Scope":
        return replace(self, name=f"{self.name}.{child}".lstrip("."))

    def tensor(self, name: str) -> Tensor:
        """One of the module's tensors, as stored."""
        return self.weights[(self / name).name]

    def exists(self) -> bool:
        """Whether the checkpoint has a weight for this module."""
        return f"{self.name}.weight" in self.weights
