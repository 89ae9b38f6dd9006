"""The gated MLP that Llama and its relatives share."""

from torch import Tensor

from triptych_kernels import Activation, CannotLoad
from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.linear import ColumnParallelLinear, RowParallelLinear
from triptych_llm.layers.scope import Scope

_GATED_ACTIVATIONS: dict[str, Activation] = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}


def gated_activation(name: str) -> Activation:
    """The kernels' activation for a gate whose function a config gives by this name."""
    if name not in _GATED_ACTIVATIONS:
        raise CannotLoad(f"the activation {name} is not supported")
    return _GATED_ACTIVATIONS[name]


class GatedMlp:
    """down_proj(activation(gate_proj(x)) * up_proj(x))."""

    def __init__(self, scope: Scope, width: int, activation: str) -> None:
        inner, _ = (scope / "gate_proj").matrix_shape()
        scope.check_shapes(gate_proj=(inner, width), up_proj=(inner, width), down_proj=(width, inner))
        self.gate_up_proj = ColumnParallelLinear(scope, "gate_proj", "up_proj", activation=gated_activation(activation))
        self.down_proj = RowParallelLinear(scope, "down_proj")

    def __call__(self, x: Tensor, adapters: AdapterPlan | None, residual: Tensor | None = None) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, adapters), adapters, residual)
