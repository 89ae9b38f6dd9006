"""Linear layers: how they are loaded, divided among ranks and adapted."""

from functools import partial

from torch import Tensor
from torch.nn import functional

from triptych_kernels import Activation
from triptych_kernels.layers import load_linear
from triptych_kernels.low_rank import AdapterPlan
from triptych_kernels.weights import Parts
from triptych_llm.layers.scope import Scope


class Linear:
    """One matmul, of the given part of each module's weight, which stays dense or quantized as it is stored."""

    def __init__(
        self, scope: Scope, parts: Parts, activation: Activation = "none", with_bias: bool = True, exact: bool = False
    ) -> None:
        """Neither `--quantization int8` nor `--activations` rounds an `exact` one."""
        self._matmul = load_linear(scope.kernels, scope.weights, parts, activation, with_bias, exact)
        self._low_rank = scope.adapters.linear(scope.weights, parts) if scope.adapters else None

    def __call__(self, x: Tensor, adapters: AdapterPlan | None, residual: Tensor | None = None) -> Tensor:
        """`adapters` are those of x's rows. With a `residual`, it adds its output to that, in place, and returns it."""
        return self._matmul(x, residual, self._low_rank(x, adapters) if adapters and self._low_rank else None)


class ReplicatedLinear(Linear):
    """Every rank computes all of it."""

    def __init__(self, scope: Scope, module: str, activation: Activation = "none") -> None:
        super().__init__(scope, {(scope / module).name: ()}, activation)


class ColumnParallelLinear(Linear):
    """Each rank computes its share of the outputs. Several modules become one matmul, their outputs side by side."""

    def __init__(self, scope: Scope, *modules: str, activation: Activation = "none") -> None:
        parts = {(scope / module).name: (_own_features(scope / module, axis=0),) for module in modules}
        super().__init__(scope, parts, activation)


class HeadParallelLinear(Linear):
    """A column-parallel layer whose outputs are attention heads. Each rank computes whole heads."""

    def __init__(self, scope: Scope, *modules: str, head_dim: int) -> None:
        counts = {(scope / module).name: (scope / module).matrix_shape()[0] for module in modules}
        parts = {name: (scope.parallel.own_head_features(count, head_dim),) for name, count in counts.items()}
        super().__init__(scope, parts)


class RowParallelLinear(Linear):
    """Each rank multiplies its share of the inputs, as a column-parallel layer gave them, and the ranks add up."""

    def __init__(self, scope: Scope, module: str) -> None:
        self._parallel = scope.parallel
        parts = {(scope / module).name: (slice(None), _own_features(scope / module, axis=1))}
        super().__init__(scope, parts, with_bias=scope.parallel.rank == 0)

    def __call__(self, x: Tensor, adapters: AdapterPlan | None, residual: Tensor | None = None) -> Tensor:
        return self._parallel.summed(partial(super().__call__, x, adapters), residual)


class ParallelLmHead:
    """Each rank computes the logits of its share of the vocabulary, and all of them get the whole."""

    def __init__(self, module: Scope, width: int, max_vocab_size: int) -> None:
        """It may not give more tokens than the model can take as input."""
        self.vocab_size = min(module.matrix_shape()[0], max_vocab_size)
        module.weights.check_matrix(module.name, (self.vocab_size, width))
        self._parallel = module.parallel
        self._own_logits = Linear(module, {module.name: (_own_features(module, axis=0),)})

    def __call__(self, x: Tensor, adapters: AdapterPlan | None) -> Tensor:
        """Float32 [tokens, vocab_size]."""
        logits = self._own_logits(x, adapters)
        if self._parallel.size > 1:
            padding = self._parallel.largest_share(self.vocab_size) - logits.shape[1]
            logits = self._parallel.all_gather(functional.pad(logits, (0, padding)))[:, : self.vocab_size]
        return logits.float().contiguous()


def _own_features(module: Scope, axis: int) -> slice:
    return module.parallel.own_features(module.matrix_shape()[axis], f"features of {module.name}")
