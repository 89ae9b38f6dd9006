"""Where a layer's tensors come from, and where they go."""

from dataclasses import dataclass, replace

from torch import Tensor

from triptych_kernels import Kernels
from triptych_kernels.weights import Weights
from triptych_llm.layers.adapters import DecoderAdapters
from triptych_llm.layers.parallel import ONE_RANK, TensorParallel


@dataclass(frozen=True)
class Scope:
    """A module of a checkpoint, with all that is needed to load it. `scope / "mlp"` is a module within it."""

    weights: Weights
    kernels: Kernels
    parallel: TensorParallel = ONE_RANK
    adapters: DecoderAdapters | None = None
    name: str = ""

    def __truediv__(self, child: str | int) -> "Scope":
        return replace(self, name=f"{self.name}.{child}".lstrip("."))

    def tensor(self, name: str, *shape: int) -> Tensor:
        """One of the module's tensors as stored, which must have this shape."""
        return self.weights.shaped((self / name).name, *shape)

    def matrix_shape(self) -> tuple[int, int]:
        """The outputs and inputs of a linear module, or the rows and columns of a table."""
        return self.weights.matrix_shape(self.name)

    def check_shapes(self, **shapes: tuple[int, int]) -> None:
        """Raises CannotLoad unless these linear modules, float or quantized, have these outputs and inputs."""
        for child, shape in shapes.items():
            self.weights.check_matrix((self / child).name, shape)

    def skip(self, *modules: str) -> None:
        """Accepts these modules unread, in the checkpoint and in adapters, since they cannot change an answer."""
        for name in ((self / module).name for module in modules):
            self.weights.read.update(each for each in self.weights.names if each.startswith(f"{name}."))
            if self.adapters:
                self.adapters.skip(name)

    def exists(self) -> bool:
        """Whether the checkpoint has a weight for this module."""
        return self.weights.has_matrix(self.name)
