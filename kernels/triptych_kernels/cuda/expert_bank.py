"""The launch shapes of the experts' kernels."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from triptych_kernels.cuda import experts
from triptych_kernels.cuda.expert_stack import ExpertStack
from triptych_kernels.cuda.stripes import BLOCK
from triptych_kernels.experts import Routing
from triptych_kernels.interface import Activation

_CHOICES_AT_ONCE = 1024
_COMBINE_BLOCK = 512


class Tile(NamedTuple):
    """How a program of the grouped matmul is shaped."""

    rows: int
    width: int
    depth: int
    stages: int
    warps: int = 4


def _tile(rows_per_expert: float, is_quantized: bool, is_gated: bool, item_bytes: int) -> Tile:
    """As tall as an average expert's rows, within the 99 KiB of shared memory that consumer cards have."""
    if item_bytes == 4:
        return Tile(rows=16, width=32, depth=BLOCK if is_quantized else 64, stages=2)
    if rows_per_expert <= 16:
        return Tile(rows=16, width=64, depth=BLOCK, stages=3)
    if is_quantized:
        return Tile(rows=64, width=64, depth=BLOCK, stages=3)
    return Tile(rows=64, width=64 if is_gated else 128, depth=64, stages=3)


def route(logits: Tensor, top_k: int, normalize: bool) -> Routing:
    tokens, count = logits.shape
    expert_ids = logits.new_empty((tokens, top_k), dtype=torch.int64)
    weights = logits.new_empty((tokens, top_k), dtype=torch.float32)
    experts.route[(tokens,)](
        logits, expert_ids, weights,
        EXPERTS=count, PADDED_EXPERTS=triton.next_power_of_2(count), TOP_K=top_k, NORMALIZE=normalize, num_warps=1,
    )  # fmt: skip
    return Routing(expert_ids, weights)


class TritonExperts:
    """An `ExpertBank` of four launches, which a CUDA graph can replay."""

    def __init__(self, gate_up: ExpertStack, down: ExpertStack, activation: Activation) -> None:
        self._gate_up = gate_up
        self._down = down
        self._activation = activation
        self._count = len(down.tensors[0])

    def __call__(self, x: Tensor, routing: Routing, add_to: Tensor | None = None) -> Tensor:
        tokens, top_k = routing.expert_ids.shape
        width = x.shape[1]
        counts = x.new_empty(self._count, dtype=torch.int32)
        choices = x.new_empty(tokens * top_k, dtype=torch.int32)
        experts.group[(self._count,)](routing.expert_ids, counts, choices, len(choices), BLOCK=_CHOICES_AT_ONCE)
        inner = self._multiply(self._gate_up, counts, choices, x, self._activation)
        results = self._multiply(self._down, counts, choices, inner, "none")
        out = torch.empty_like(x) if add_to is None else add_to
        experts.combine[tokens, triton.cdiv(width, _COMBINE_BLOCK)](
            results, routing.weights, out, ADD=add_to is not None, TOP_K=top_k, SIZE=width, BLOCK=_COMBINE_BLOCK
        )
        return out

    def _multiply(
        self, stack: ExpertStack, counts: Tensor, choices: Tensor, x: Tensor, activation: Activation
    ) -> Tensor:
        num_choices = len(choices)
        is_gated = activation != "none"
        tile = _tile(num_choices / self._count, stack.constants["ENCODING"] is not None, is_gated, x.element_size())
        most_tiles = min(num_choices, num_choices // tile.rows + self._count)
        out = x.new_empty(num_choices, stack.constants["OUTPUTS"] // (2 if is_gated else 1))
        experts.multiply_grouped[(most_tiles * triton.cdiv(out.shape[1], tile.width),)](
            *stack.tensors, counts, choices, x, out, **stack.constants,
            EXPERTS=self._count, PADDED_EXPERTS=triton.next_power_of_2(self._count),
            CHOICES_PER_ROW=num_choices // len(x), ACTIVATION=activation,
            ROWS=tile.rows, WIDTH=tile.width, DEPTH=tile.depth, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out
