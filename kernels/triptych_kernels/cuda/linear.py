"""Linear layers on a card, and the launch shapes of matmuls with a quantized weight."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from triptych_kernels.cuda import quantized
from triptych_kernels.cuda.launch import card_of, dot_width
from triptych_kernels.cuda.stripes import BLOCK, StripedWeight
from triptych_kernels.packed_weight import BITS, MOST_FUSED_TOKENS, PackedWeight
from triptych_kernels.reference import ACTIVATIONS, TorchLinear

_WIDTH = 64
_MAX_SPLITS = 16
_BLOCKS_PER_SPLIT = 4  # With fewer, summing the splits costs more than they gain.
_SUMMED_WIDTH = 256
_WIDENED_WIDTH = 32


class Tile(NamedTuple):
    """How a program of the matmul is shaped."""

    rows: int
    stages: int
    programs_per_sm: int  # The blocks are split until the card has this many.


def _tile(x: Tensor, bits: int) -> Tile:
    if x.element_size() == 4:
        return Tile(min(32, dot_width(len(x))), stages=2, programs_per_sm=4)
    rows = min(128, dot_width(len(x)))
    return Tile(rows, stages=3, programs_per_sm=2 if rows > 32 else 9 if bits == 4 else 4)


class TritonLinear(TorchLinear):
    """A `Linear` that widens a quantized weight inside its matmul. A float weight goes to cuBLAS."""

    def __call__(self, x: Tensor, add_to: Tensor | None = None, adapter_term: Tensor | None = None) -> Tensor:
        only_multiplies = self.bias is None and adapter_term is None and self.activate is ACTIVATIONS["none"]
        if add_to is not None and only_multiplies and isinstance(self.weight, Tensor):
            return add_to.addmm_(x, self.weight.T)
        return super().__call__(x, add_to, adapter_term)

    def _multiply_packed(self, x: Tensor, weight: PackedWeight) -> Tensor:
        tokens = len(x)
        if not 0 < tokens <= MOST_FUSED_TOKENS:
            return super()._multiply_packed(x, weight)
        tile = _tile(x, BITS[weight.encoding])
        tiles = triton.cdiv(tokens, tile.rows), triton.cdiv(weight.outputs, _WIDTH)
        blocks = triton.cdiv(weight.columns, BLOCK)
        to_fill_card = tile.programs_per_sm * card_of(x.device).multiprocessors // (tiles[0] * tiles[1])
        blocks_per_split = triton.cdiv(blocks, max(1, min(_MAX_SPLITS, to_fill_card, blocks // _BLOCKS_PER_SPLIT)))
        splits = triton.cdiv(blocks, blocks_per_split)
        out = x.new_empty(tokens, weight.outputs)
        partials = out if splits == 1 else x.new_empty((splits, *out.shape), dtype=torch.float32)
        quantized.multiply[(*tiles, splits)](
            *_tensors(weight), x, x if self.bias is None else self.bias, partials, tokens, blocks_per_split,
            **_constants(weight), WIDTH=_WIDTH, BIASED=self.bias is not None, ROWS=tile.rows,
            num_stages=tile.stages,
        )  # fmt: skip
        if splits > 1:
            quantized.sum_splits[tokens, triton.cdiv(weight.outputs, _SUMMED_WIDTH)](
                partials, out, splits, OUTPUTS=weight.outputs, MAX_SPLITS=_MAX_SPLITS, WIDTH=_SUMMED_WIDTH
            )
        return out

    def _widen(self, weight: PackedWeight, outputs: slice, dtype: torch.dtype) -> Tensor:
        count = outputs.stop - outputs.start
        out = weight.codes.new_empty((count, weight.columns), dtype=dtype)
        quantized.widen[triton.cdiv(weight.columns, BLOCK), triton.cdiv(count, _WIDENED_WIDTH)](
            *_tensors(weight), out, outputs.start, count, **_constants(weight), WIDTH=_WIDENED_WIDTH
        )
        return out


def _tensors(weight: PackedWeight) -> list[Tensor]:
    """The scales stand in for what the weight does not have, and the kernel does not read."""
    parts = weight.codes, weight.scales, weight.zeros, weight.scale_divisors, weight.groups
    return [part if isinstance(part, Tensor) else weight.scales for part in parts]


def _constants(weight: PackedWeight) -> dict[str, Any]:
    assert isinstance(weight, StripedWeight)
    return {
        "ENCODING": weight.encoding,
        "BITS": BITS[weight.encoding],
        "OUTPUTS": weight.outputs,
        "COLUMNS": weight.columns,
        "RUN": weight.run,
        "GROUP_RUNS": weight.runs_per_group,
        "ZERO": None if isinstance(weight.zeros, Tensor) else weight.zeros,
        "DIVIDED": weight.scale_divisors is not None,
    }
