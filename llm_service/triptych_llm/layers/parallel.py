"""Tensor parallelism: which share of a layer is a rank's, and how the ranks join their results."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from triptych_kernels import CannotLoad, DeltaHeads, Heads

_ALIGNMENT = 8  # Of an uneven share. A card's fastest matmuls need rows that start at multiples of 16 bytes.


@dataclass(frozen=True)
class TensorParallel:
    """This process's place among the ranks that share each layer. By default it is the only one."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = lambda tensor: tensor  # The sum over all ranks. It may work in place.
    all_gather: Callable[[Tensor], Tensor] = lambda tensor: tensor  # All ranks' equal matrices, side by side.

    def summed(self, own_share: Callable[[Tensor | None], Tensor], residual: Tensor | None) -> Tensor:
        """The sum of all ranks' shares. With a `residual`, it adds that in place, and returns the residual.

        `own_share` takes what to add to. Only a lone rank gives it the residual, which the others would count again.
        """
        if self.size == 1:
            return own_share(residual)
        total = self.all_reduce(own_share(None))
        return total if residual is None else residual.add_(total)

    def largest_share(self, count: int) -> int:
        """The most of `count` features that one rank has."""
        if count % self.size == 0:
            return count // self.size
        return -(-count // (self.size * _ALIGNMENT)) * _ALIGNMENT

    def own_features(self, count: int, what: str) -> slice:
        """This rank's share of `count` features. If they do not divide, the last rank has fewer."""
        share = self.largest_share(count)
        if share * (self.size - 1) >= count:
            raise CannotLoad(f"the {count} {what} are too few for {self.size} ranks")
        return slice(self.rank * share, min(count, (self.rank + 1) * share))

    def own_head_features(self, count: int, head_dim: int) -> slice:
        """This rank's share of `count` features, in whole heads. Heads that are fewer than ranks are repeated."""
        num_heads = count // head_dim
        first = self.rank * num_heads // self.size
        return slice(first * head_dim, (first + max(1, num_heads // self.size)) * head_dim)

    def own_heads(self, heads: Heads) -> Heads:
        """The shape of this rank's attention. Raises CannotLoad if the heads do not divide."""
        if self.size not in (sizes := parallel_sizes(heads)):
            raise CannotLoad(
                f"{heads.query} attention heads with {heads.kv} KV heads cannot be divided among {self.size} ranks; "
                f"--tensor-parallel-size may be {', '.join(map(str, sizes))}"
            )
        return replace(heads, query=heads.query // self.size, kv=max(1, heads.kv // self.size))

    def own_hybrid_heads(self, heads: Heads, delta: DeltaHeads) -> tuple[Heads, DeltaHeads]:
        """As `own_heads`, for a model that also has Gated DeltaNet. Its key heads divide as KV heads do."""
        also = parallel_sizes(Heads(delta.value, delta.key, delta.key_dim))
        if self.size not in (sizes := [size for size in parallel_sizes(heads) if size in also]):
            raise CannotLoad(
                f"{heads.query} attention heads with {heads.kv} KV heads, and Gated DeltaNet's {delta.value} heads "
                f"with {delta.key} key heads, cannot be divided among {self.size} ranks; "
                f"--tensor-parallel-size may be {', '.join(map(str, sizes))}"
            )
        return self.own_heads(heads), replace(delta, value=delta.value // self.size, key=max(1, delta.key // self.size))


ONE_RANK = TensorParallel()


def parallel_sizes(heads: Heads) -> list[int]:
    """The numbers of ranks that give each the same number of query heads, and the KV heads of those."""
    divisors = (size for size in range(1, heads.query + 1) if heads.query % size == 0)
    return [size for size in divisors if heads.kv % size == 0 or size % heads.kv == 0]
