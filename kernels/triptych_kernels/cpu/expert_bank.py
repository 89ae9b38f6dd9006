"""A layer's packed experts, and the operations that choose and run them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cpu import experts, matmul
from triptych_kernels.cpu.linear import PackedLinear
from triptych_kernels.cpu.native_op import NativeOp
from triptych_kernels.cpu.tracer import Traced
from triptych_kernels.experts import Routing


def route(logits: Tensor, top_k: int, normalize: bool) -> Routing:
    if isinstance(logits, Traced):  # One placeholder stands for both tensors.
        both = _router(logits.width, top_k, normalize)(logits)
        return Routing(both, both)
    expert_ids, weights = _router(logits.shape[1], top_k, normalize)(logits).chunk(2, dim=1)
    return Routing(expert_ids.long(), weights.contiguous())


@functools.cache
def _router(num_experts: int, top_k: int, normalize: bool) -> NativeOp:
    if not 0 < top_k <= num_experts:
        raise ValueError(f"cannot choose {top_k} of {num_experts} experts")
    return NativeOp(
        experts.route, np.array([(num_experts, top_k, normalize)], experts.ROUTER), (num_experts, 2 * top_k)
    )


class PackedExperts:
    """An `ExpertBank` of packed linear layers. Each has its own task function, so they need not be stored alike."""

    def __init__(self, layers: Sequence[tuple[PackedLinear, PackedLinear]], threads: int) -> None:
        """`layers` are each expert's gate and up, and its down."""
        self._layers = layers  # They keep alive the weights whose addresses are in the table.
        self._matmuls = np.array([[pair[stage].matmul[0] for pair in layers] for stage in range(2)], matmul.MATMUL)
        self._state = np.zeros(experts.BOUNDS + len(layers) + 1, np.int64)
        self._threads = threads
        self._ops: dict[int, tuple[NativeOp, NativeOp]] = {}  # By the number of experts that a token takes.

    def __call__(self, x: Tensor, routing: Routing, add_to: Tensor | None = None) -> Tensor:
        both = _traced_routing(routing) if isinstance(x, Traced) else self._checked_routing(routing, len(x))
        top_k = (both.width if isinstance(both, Traced) else both.shape[1]) // 2
        if top_k not in self._ops:
            self._ops[top_k] = self._build_ops(top_k)
        group, multiply = self._ops[top_k]
        return multiply(x, group(both), add_to)

    def _build_ops(self, top_k: int) -> tuple[NativeOp, NativeOp]:
        width, inner = self._matmuls["inputs"][:, 0].tolist()
        addresses = self._matmuls.ctypes.data, self._state.ctypes.data
        layer = np.array([(*addresses, len(self._layers), top_k, width, inner, self._threads)], experts.LAYER)
        group = NativeOp(experts.group, layer, (2 * top_k, top_k * (2 + width + inner)), num_tasks=1)
        return group, NativeOp(experts.multiply, layer, (width, width), num_tasks=self._threads)

    def _checked_routing(self, routing: Routing, tokens: int) -> Tensor:
        """The tasks check no bounds."""
        expert_ids = routing.expert_ids.numpy()
        if len(expert_ids) != tokens or routing.weights.shape != expert_ids.shape:
            raise ValueError(f"cannot take {tokens} tokens through a routing of {expert_ids.shape}")
        if ((expert_ids < 0) | (expert_ids >= len(self._layers))).any():
            raise ValueError(f"a token is routed to none of the {len(self._layers)} experts")
        return torch.from_numpy(np.hstack([expert_ids, routing.weights.numpy()], dtype=np.float32))


def _traced_routing(routing: Routing) -> Any:
    if not isinstance(routing.weights, Traced) or routing.weights is not routing.expert_ids:
        raise TypeError("the layer has a routing of its own")
    return routing.weights
