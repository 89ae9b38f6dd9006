"""One matrix of each of a layer's experts, stacked on the card so that a kernel finds any of them by its number."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triptych_kernels.cuda.stripes import as_words, runs_per_group
from triptych_kernels.interface import CannotLoad
from triptych_kernels.packed_weight import BITS, PackedWeight
from triptych_kernels.quantized_weight import QuantizedWeight


class ExpertStack(NamedTuple):
    """The arguments of `multiply_grouped` that describe the weights."""

    tensors: Sequence[Tensor]  # Another stands in for any that the weights do not have, and the kernel does not read.
    constants: dict[str, Any]


class StackBuilder:
    """Float matrices go straight to their place. Quantized ones wait, packed, until the shapes of all are known."""

    def __init__(self, count: int, device: torch.device, dtype: torch.dtype) -> None:
        self._count = count
        self._device = device
        self._dtype = dtype
        self._floats: Tensor | None = None
        self._packed: list[PackedWeight] = []

    def add(self, expert: int, weight: Tensor | QuantizedWeight) -> None:
        if isinstance(weight, QuantizedWeight):
            self._packed.append(PackedWeight.of(weight))
            return
        if self._floats is None:
            self._floats = torch.empty(self._count, *weight.shape, device=self._device, dtype=self._dtype)
        self._floats[expert] = weight

    def build(self) -> ExpertStack:
        forms = {each.encoding for each in self._packed} | (set() if self._floats is None else {"float"})
        if len(forms) > 1:
            stored = " and ".join(sorted(forms))
            raise CannotLoad(f"a layer has experts in {stored}; on a GPU they must all be stored alike")
        return _stack_packed(self._packed, self._device) if self._floats is None else _stack_floats(self._floats)


def _stack_floats(floats: Tensor) -> ExpertStack:
    _, outputs, inputs = floats.shape
    unused = {"BITS": 16, "RUN": 0, "GROUP_RUNS": 0, "GROUPS": 0, "ZERO": 0, "DIVIDED": False, "ORDERED": False}
    sizes = {"OUTPUTS": outputs, "INPUTS": inputs, "COLUMNS": inputs}
    return ExpertStack([floats] * 6, {"ENCODING": None} | sizes | unused)


def _stack_packed(weights: Sequence[PackedWeight], device: torch.device) -> ExpertStack:
    """A rank's slices of act-order weights differ in their groups and columns, so each is padded to the largest."""

    def stack(tensors: Iterable[Tensor], fill: int = 0) -> Tensor:
        parts = list(tensors)
        shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else torch.float32
        stacked = torch.full([len(parts), *shape], fill, dtype=dtype, device=device)
        for home, part in zip(stacked, parts, strict=True):
            home[tuple(map(slice, part.shape))] = part
        return stacked

    first = weights[0]
    run = min(each.run for each in weights)
    zero_points = {None if isinstance(each.zeros, Tensor) else each.zeros for each in weights}
    zero = zero_points.pop() if len(zero_points) == 1 else None
    divisors = [each.scale_divisors for each in weights if each.scale_divisors is not None]
    is_ordered = any(each.order is not None for each in weights)
    in_order = torch.arange(first.inputs, dtype=torch.int32)

    codes = as_words(stack(each.codes for each in weights), BITS[first.encoding])
    scales = stack(each.scales for each in weights)
    zeros = stack(map(_zero_points, weights)) if zero is None else scales
    run_groups = [each.groups.repeat_interleave(each.run // run) for each in weights]
    groups = stack(run_groups)
    orders = (in_order if each.order is None else each.order for each in weights)
    order = stack(orders, fill=first.inputs) if is_ordered else groups
    constants = {
        "ENCODING": first.encoding,
        "BITS": BITS[first.encoding],
        "OUTPUTS": first.outputs,
        "INPUTS": first.inputs,
        "COLUMNS": groups.shape[1] * run,
        "RUN": run,
        "GROUP_RUNS": runs_per_group(run_groups),
        "GROUPS": scales.shape[1],
        "ZERO": zero,
        "DIVIDED": bool(divisors),
        "ORDERED": is_ordered,
    }
    return ExpertStack([codes, scales, zeros, stack(divisors) if divisors else scales, groups, order], constants)


def _zero_points(weight: PackedWeight) -> Tensor:
    return torch.as_tensor(weight.zeros, dtype=torch.int16).expand(weight.scales.shape)
