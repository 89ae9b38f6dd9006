"""Normalisation layers."""

import torch
from torch import Tensor

from triptych_kernels import layers
from triptych_llm.layers.scope import Scope


class RmsNorm:
    def __init__(self, module: Scope, size: int, eps: float, *, one_plus: bool = False, weighted: bool = True) -> None:
        """With `one_plus` it scales by 1 + weight. One that is not `weighted` reads nothing from the checkpoint."""
        self._weight = _load_weight(module, size, one_plus) if weighted else module.kernels.place(torch.ones(size))
        self._kernels = module.kernels
        self._eps = eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, it adds its output to that, in place, and returns it."""
        normed = self._kernels.rms_norm(x, self._weight, self._eps)
        return normed if residual is None else residual.add_(normed)


class LayerNorm(layers.LayerNorm):
    def __init__(self, module: Scope, size: int, eps: float) -> None:
        super().__init__(module.kernels, module.weights, module.name, size, eps)


class HeadRmsNorm:
    """RMSNorm of each attention head by itself, in place. Heads after the given ones are left as they are."""

    def __init__(
        self, scope: Scope, head_dim: int, eps: float, *, one_plus: bool = False, unweighted: int = 0, **num_heads: int
    ) -> None:
        """`num_heads` names each norm's module, with how many consecutive heads it covers.

        So many `unweighted` heads follow those. With `one_plus` the others are scaled by 1 + weight.
        """
        weights = [_load_weight(scope / name, head_dim, one_plus).expand(n, -1) for name, n in num_heads.items()]
        self._weights = torch.cat([*weights, scope.kernels.place(torch.ones(unweighted, head_dim))])
        self._kernels = scope.kernels
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm_heads(x, self._weights, self._eps)


def _load_weight(module: Scope, size: int, one_plus: bool) -> Tensor:
    """1 + weight stays in float32, since 16 bits would round most of a small weight away."""
    weight = module.tensor("weight", size)
    return (1 + weight.float()).to(module.kernels.device) if one_plus else module.kernels.place(weight)
