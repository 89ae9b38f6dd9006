"""Mixtures of experts: a router chooses a few of many gated MLPs for each token."""

from functools import partial

from torch import Tensor

from triptych_kernels import CannotLoad
from triptych_kernels.expert_weights import ExpertsShape, read_experts
from triptych_kernels.experts import Routing
from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.linear import Linear
from triptych_llm.layers.mlp import gated_activation
from triptych_llm.layers.scope import Scope


class Router:
    """A linear layer scores the experts, and a token takes the `top_k` best. Every rank computes all of it."""

    def __init__(self, module: Scope, num_experts: int, width: int, top_k: int, normalize: bool = True) -> None:
        """The weights are a softmax: over the chosen experts with `normalize`, and otherwise over all."""
        if not 0 < top_k <= num_experts:
            raise CannotLoad(f"the config gives each token {top_k} of {num_experts} experts")
        module.weights.check_matrix(module.name, (num_experts, width))
        self._logits = Linear(module, {module.name: ()}, exact=True)  # It is small, and a close call costs much.
        self._kernels = module.kernels
        self._top_k = top_k
        self._normalize = normalize

    def __call__(self, x: Tensor, adapters: AdapterPlan | None) -> Routing:
        return self._kernels.route(self._logits(x, adapters), self._top_k, self._normalize)


class Experts:
    """Gated MLPs of one shape. Each rank has its share of every expert's inner features, and the ranks add up."""

    def __init__(self, module: Scope, num_experts: int, width: int, inner: int, activation: str) -> None:
        """`activation` is the gates' function, as a config names it."""
        self._parallel = module.parallel
        own = module.parallel.own_features(inner, f"inner features of {module.name}")
        experts = read_experts(module.weights, module.name, ExpertsShape(num_experts, width, inner), own)
        self._bank = module.kernels.expert_bank(experts, num_experts, gated_activation(activation))

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
        """The weighted sum of each token's experts, given as in a `Routing`.

        With a `residual`, it adds its output to that, in place, and returns it.
        """
        return self._parallel.summed(partial(self._bank, x, Routing(expert_ids, weights)), residual)
