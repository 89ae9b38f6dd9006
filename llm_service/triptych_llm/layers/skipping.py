"""Spares most of a prompt's tokens the work after the last keys and values, which only logits depend on."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triptych_kernels import Kernels, Layer


class SkippingLayers:
    """A decoder's layers. Of a batch with `outputs`, all tokens pass through `storing`, and only those through `last`.

    Any other batch passes through `layers`, which do the same for all its tokens.
    """

    def __init__(
        self, kernels: Kernels, width: int, layers: Sequence[Layer], storing: Sequence[Layer], last: Sequence[Layer]
    ) -> None:
        self.layers = kernels.fuse(layers, width).layers
        self.storing = kernels.fuse(storing, width)
        self.last = kernels.fuse(last, width)

    def __call__(self, hidden: Tensor, inputs: Any, batch: Any) -> None:
        """`inputs` is a tensor or a dict of them, with a row for each token."""
        if not batch.outputs:
            for layer in self.layers:
                layer(hidden, inputs, batch)
            return
        self.storing(hidden, inputs, batch)
        indices, plans, adapters = batch.outputs
        if len(indices):
            outputs = hidden.index_select(0, indices)
            self.last(outputs, _rows(inputs, indices), batch._replace(plans=plans, adapters=adapters))
            hidden.index_copy_(0, indices, outputs)


def _rows(inputs: Any, indices: Tensor) -> Any:
    if isinstance(inputs, Tensor):
        return inputs.index_select(0, indices)
    return {key: each.index_select(0, indices) for key, each in inputs.items()}
