"""Linear layers: how they are loaded, divided among ranks and adapted."""

from collections.abc import Mapping

from torch import Tensor

from triptych_kernels import Activation
from triptych_kernels.weights import Index
from triptych_llm.layers.scope import Scope


class Linear:
    """One matmul, of the given part of each module's weight. The backend decides whether it is dense or quantized."""

    def __init__(
        self, scope: Scope, parts: Mapping[str, Index], activation: Activation = "none", with_bias: bool = True
    ) -> None:
        weight, bias = scope.weights.stacked_parts(parts)
        self.num_outputs = len(weight)
        self._matmul = scope.kernels.linear(weight, bias if with_bias else None, activation)
        self._adapter = scope.find_adapter(parts)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, it adds its output to that, in place, and returns it."""
        return self._matmul(x, residual, self._adapter(x) if self._adapter else None)


class ReplicatedLinear(Linear):
    """Every rank has the whole weight."""

    def __init__(self, module: Scope) -> None:
        super().__init__(module, {module.name: ()})


class ColumnParallelLinear(Linear):
    """Each rank computes its share of the outputs. Several modules become one matmul, their outputs side by side."""

    def __init__(self, scope: Scope, *modules: str, activation: Activation = "none") -> None:
        parts = {(scope / module).name: (_own_part(scope / module, axis=0),) for module in modules}
        super().__init__(scope, parts, activation)


class RowParallelLinear(Linear):
    """Each rank multiplies its share of the inputs, as a column-parallel layer gave them, and the ranks add up."""

    def __init__(self, scope: Scope, module: str) -> None:
        self._parallel = scope.parallel
        parts = {(scope / module).name: (slice(None), _own_part(scope / module, axis=1))}
        super().__init__(scope, parts, with_bias=scope.parallel.rank == 0)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._parallel.size == 1:
            return super().__call__(x, residual)
        total = self._parallel.all_reduce(super().__call__(x))
        return total if residual is None else residual.add_(total)


def _own_part(module: Scope, axis: int) -> slice:
    if module.parallel.size == 1:  # Which spares opening the file for the shape.
        return slice(None)
    count = module.weights.shape(f"{module.name}.weight")[axis]
    return module.parallel.own_part(count, f"features of {module.name}")
