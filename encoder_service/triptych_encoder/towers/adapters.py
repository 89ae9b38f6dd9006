"""A tower's LoRA adapters, of which one at a time applies to a whole batch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from triptych_common.models.adapters import Adapter
from triptych_kernels import CannotLoad, Kernels, Linear
from triptych_kernels.low_rank import AdapterPlan, Factors, LowRankLayer, LowRankModule
from triptych_kernels.tensors import Tensors, first_and_count

BASE = ""
"""In place of an adapter's `tower_fingerprint`: the tower as the checkpoint has it."""

Shape = tuple[int, ...]
"""Of a base module's weight: its outputs, and then its inputs or the other axes of its filters."""


class TowerAdapters:
    """The adapters that change a tower, each known by its `tower_fingerprint`. They share the base's weights.

    Layers pass through `adapt` as they load, and then it is finished. It is used on the tower's thread alone.
    """

    def __init__(self, adapters: Sequence[Adapter], kernels: Kernels) -> None:
        distinct = {adapter.tower_fingerprint: adapter for adapter in adapters if adapter.touches_tower}
        self.fingerprints = (BASE, *distinct)  # By their numbers in the bank.
        self._files = {number: _FactorFile(adapter) for number, adapter in enumerate(distinct.values(), 1)}
        self._bank = kernels.adapter_bank(len(distinct), len(distinct))
        self._applied = 0
        self._plans: dict[int, AdapterPlan] = {}  # Of the applied adapter, by the number of rows.

    def adapt(
        self, layer: Linear, shapes: Mapping[str, Shape], as_matrix: Callable[[Tensor], Tensor] = lambda a: a
    ) -> Linear:
        """The layer that joins these modules, with the applied adapter's term. If none has one, it is `layer` itself.

        `as_matrix` does to an adapter's first factor what was done to a convolution's filters.
        """
        modules = [self._module(name, shape, as_matrix) for name, shape in shapes.items()]
        factors = {number: own for module in modules for number, own in module.factors.items()}
        if not factors:
            return layer
        numbers = set(factors)
        term = self._bank.add(LowRankLayer(factors[min(numbers)].a.shape[1], modules))

        def adapted(x: Tensor, add_to: Tensor | None = None, adapter_term: Tensor | None = None) -> Tensor:
            return layer(x, add_to, term(x, self._plan(len(x))) if self._applied in numbers else adapter_term)

        return adapted

    def finish(self) -> None:
        """Refuses an adapter with a part that no layer took. Then it allocates their memory, and compiles."""
        for file in self._files.values():
            file.check_all_taken()
        if self._files:
            self._bank.finish()

    @contextlib.contextmanager
    def applied(self, fingerprint: str) -> Iterator[None]:
        """Within the block, the tower computes with this adapter. Outside, it is the base."""
        self._applied = self.fingerprints.index(fingerprint)
        try:
            yield
        finally:
            self._applied = 0
            self._plans.clear()

    def _module(self, name: str, shape: Shape, as_matrix: Callable[[Tensor], Tensor]) -> LowRankModule:
        taken = {number: file.take(name, shape) for number, file in self._files.items()}
        return LowRankModule(
            shape[0], {number: own._replace(a=as_matrix(own.a)) for number, own in taken.items() if own}
        )

    def _plan(self, num_rows: int) -> AdapterPlan:
        if num_rows not in self._plans:
            self._plans[num_rows] = self._bank.plan(np.full(num_rows, self._applied))
        return self._plans[num_rows]


class _FactorFile:
    """One adapter's file, from which each module of the tower must be taken."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._tensors = Tensors([adapter.weights_file])

    def take(self, name: str, shape: Shape) -> Factors | None:
        """Its factors for the base's module of this name and shape, if it adapts that."""
        if not (module := self._adapter.linear(name)):
            return None
        a = self._tensors[module.a]
        b = self._tensors[module.b].flatten(1)  # A convolution's has filters of one value.
        if (stored := (len(b), *a.shape[1:])) != shape:
            raise CannotLoad(
                f"the adapter {self._adapter.name} adapts {module.name} with the shape {list(stored)}, "
                f"which is {list(shape)} in the base; is that its base?"
            )
        return Factors(a, b, module.scaling)

    def check_all_taken(self) -> None:
        if left := [module.name for module in self._adapter.tower_modules if module.a not in self._tensors.read]:
            raise CannotLoad(
                f"the adapter {self._adapter.name} adapts {first_and_count(left)}, but of an encoder only linear "
                "layers and convolutions can be adapted (on the general tower, only those of patches); "
                "merge it into its base with peft, and serve that"
            )
