"""The transformer block that every tower is made of. Towers differ in its tensors' names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from triptych_encoder.towers.base import Abandoned
from triptych_kernels import Activation, CannotLoad, DenseAttention, Kernels
from triptych_kernels.layers import LayerNorm, Norm, gated
from triptych_kernels.weights import Weights

_MLP_ROWS = 4096  # At a time, since the MLP's wide middle would be most of a large image's memory.
_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}


def activation_of(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CannotLoad(f"the tower's activation {name} is not supported")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class BlockKind:
    norms: tuple[str, str]
    activation: Activation
    eps: float
    qkv: Sequence[str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.out_proj"
    up: Sequence[str] = ("mlp.fc1",)
    down: str = "mlp.fc2"
    norm: Callable[[Kernels, Weights, str, float], Norm] = LayerNorm
    gates: tuple[str, str] | None = None

    def load(self, kernels: Kernels, weights: Weights, name: str, count: int) -> list["Block"]:
        return [Block(self, kernels, weights, f"{name}.{i}") for i in range(count)]


class Block:
    def __init__(self, kind: BlockKind, kernels: Kernels, weights: Weights, name: str) -> None:
        self._attention_norm, self._mlp_norm = (
            kind.norm(kernels, weights, f"{name}.{n}", kind.eps) for n in kind.norms
        )
        self._qkv = kernels.linear(*weights.stacked(*(f"{name}.{part}" for part in kind.qkv)))
        self._out = kernels.linear(*weights.stacked(f"{name}.{kind.out}"))
        self._up = kernels.linear(*weights.stacked(*(f"{name}.{part}" for part in kind.up)), kind.activation)
        self._down = kernels.linear(*weights.stacked(f"{name}.{kind.down}"))
        if kind.gates:
            self._out = gated(self._out, weights[f"{name}.{kind.gates[0]}"])
            self._down = gated(self._down, weights[f"{name}.{kind.gates[1]}"])

    def __call__(self, x: Tensor, attend: DenseAttention, rotation: Tensor | None = None) -> None:
        """In place."""
        self._out(attend(self._qkv(self._attention_norm(x)), rotation), add_to=x)
        for part in x.chunk(-(-len(x) // _MLP_ROWS)):
            self._down(self._up(self._mlp_norm(part)), add_to=part)


def while_wanted(blocks: Sequence[Block], wanted: Callable[[], bool]) -> Iterator[Block]:
    for block in blocks:
        if not wanted():
            raise Abandoned
        yield block


def working_bytes(kernels: Kernels, rows: int, width: int, mlp_width: int) -> int:
    """What a block needs for this many rows."""
    return (rows * 9 * width + min(rows, _MLP_ROWS) * mlp_width) * kernels.dtype.itemsize


def by_tile(rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """On the CPU, each in memory of its own, since the cache frees them one by one."""
    return [part.clone() for part in rows.cpu().split_with_sizes(counts)]
