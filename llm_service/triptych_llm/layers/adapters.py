"""A decoder's LoRA adapters: each layer's part of them, and which rows of a batch have which."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from triptych_common.models.adapters import AdaptedModule, Adapter
from triptych_kernels import CannotLoad, Kernels
from triptych_kernels.low_rank import AdapterPlan, Factors, LowRankLayer, LowRankModule, LowRankTerm, RowAdapters
from triptych_kernels.tensors import Tensors, first_and_count
from triptych_kernels.weights import Parts, Weights, listed

_WHOLE = slice(None)


class DecoderAdapters:
    """The adapters of one rank, numbered from 1. Layers ask for their terms as they load, and then it is finished.

    A rank's term is that of its part of the weight. Of a row-parallel layer it reads its columns of A and all of B, and
    the layer's own all-reduce adds the terms up.
    """

    def __init__(self, adapters: Sequence[Adapter], kernels: Kernels, max_loras: int | None = None) -> None:
        """No step may have more than `max_loras` different adapters."""
        self._readers = {number: _Reader(each) for number, each in enumerate(adapters, 1) if each.decoder_modules}
        self._bank = kernels.adapter_bank(len(adapters), min(max_loras or len(adapters), len(adapters)))

    @property
    def numbers(self) -> list[int]:
        """Of the adapters that change the decoder. To it, one that adapts only the tower is the base."""
        return list(self._readers)

    def linear(self, base: Weights, parts: Parts) -> LowRankTerm | None:
        """The term of a layer that joins these parts of the base's modules. None if no adapter has one."""
        if not self._readers:
            return None
        modules = []
        for name, run in itertools.groupby(listed(parts), lambda part: part[0]):
            rows, (columns, *_) = zip(*((*index, _WHOLE, _WHOLE)[:2] for _, index in run), strict=True)
            outputs, inputs = base.matrix_shape(name)
            factors = self._factors(Adapter.linear, name, (outputs, inputs), rows, columns)
            modules.append(LowRankModule(sum(len(range(outputs)[span]) for span in rows), factors))
        return self._add(LowRankLayer(len(range(inputs)[columns]), modules))

    def table(self, base: Weights, name: str, rows: slice) -> LowRankTerm | None:
        """The term of these rows of an embedding table, which takes ids counted from the first of them."""
        count, width = base.matrix_shape(name)
        module = LowRankModule(width, self._factors(Adapter.table, name, (width, count), [_WHOLE], rows))
        return self._add(LowRankLayer(len(range(count)[rows]), [module], is_table=True))

    def skip(self, name: str) -> None:
        """Accepts factors for a linear module that the decoder never runs."""
        for reader in self._readers.values():
            reader.skip(name)

    def finish(self) -> None:
        """Refuses an adapter with a part that no layer took. Then it allocates their memory, and compiles."""
        for reader in self._readers.values():
            reader.check_all_read()
        if self._readers:
            self._bank.finish()

    def of_rows(self, runs: Iterable[tuple[int, int]]) -> RowAdapters | None:
        """Those of a batch, given as runs of (adapter, number of rows). None if it is all the base model's work."""
        adapters, num_rows = zip(*runs, strict=True)
        if max(adapters) > self._bank.num_adapters:
            raise ValueError(f"there is no adapter {max(adapters)}")
        return None if self._readers.keys().isdisjoint(adapters) else np.repeat(adapters, num_rows)

    def plan(self, adapters: RowAdapters | None) -> AdapterPlan | None:
        """For a batch whose rows have these adapters, which it makes resident."""
        return None if adapters is None else self._bank.plan(adapters)

    def replan(self, planned: AdapterPlan, adapters: RowAdapters) -> None:
        self._bank.replan(planned, adapters)

    def _factors(
        self,
        find: Callable[[Adapter, str], AdaptedModule | None],
        name: str,
        shape: tuple[int, int],
        outputs: Sequence[slice],
        inputs: slice,
    ) -> dict[int, Factors]:
        return {
            number: reader.factors(module, shape, outputs, inputs)
            for number, reader in self._readers.items()
            if (module := find(reader.adapter, name))
        }

    def _add(self, layer: LowRankLayer) -> LowRankTerm | None:
        return self._bank.add(layer) if any(module.factors for module in layer.modules) else None


class _Reader:
    """Reads parts of one adapter's factors from its file."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._tensors = Tensors([adapter.weights_file])

    def factors(
        self, module: AdaptedModule, shape: tuple[int, int], outputs: Sequence[slice], inputs: slice
    ) -> Factors:
        """Those of a part of a matrix, of which the base's whole is [outputs, inputs] of `shape`."""
        stored = self._tensors.shape(module.b)[0], self._tensors.shape(module.a)[1]
        if stored != shape:
            raise CannotLoad(
                f"the adapter {self.adapter.name} takes {stored[1]} inputs to {stored[0]} outputs in {module.name}, "
                f"where the base takes {shape[1]} to {shape[0]}; is that its base?"
            )
        a = self._tensors.part(module.a, (_WHOLE, inputs))
        b = torch.cat([self._tensors.part(module.b, (span,)) for span in outputs])
        return Factors(a, b, module.scaling)

    def skip(self, name: str) -> None:
        if module := self.adapter.linear(name):
            self._tensors.read.add(module.a)

    def check_all_read(self) -> None:
        if unread := [module.a for module in self.adapter.decoder_modules if module.a not in self._tensors.read]:
            raise CannotLoad(
                f"the adapter {self.adapter.name} has factors that no layer uses: {first_and_count(unread)}"
            )
