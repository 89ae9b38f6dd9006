"""A layer's packed experts, and the tensors that their kernels take and give."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cpu import experts, matmul
from triptych_kernels.cpu.linear import PackedLinear
from triptych_kernels.cpu.memory import activations
from triptych_kernels.experts import Routing


def route(logits: Tensor, top_k: int, normalize: bool) -> Routing:
    scores = logits.numpy()
    if not 0 < top_k <= scores.shape[1]:  # The kernel checks no bounds.
        raise ValueError(f"cannot choose {top_k} of {scores.shape[1]} experts")
    expert_ids = np.empty((len(scores), top_k), np.int64)
    weights = np.empty((len(scores), top_k), np.float32)
    experts.route(scores, normalize, expert_ids, weights)
    return Routing(torch.from_numpy(expert_ids), torch.from_numpy(weights))


class PackedExperts:
    """An `ExpertBank` of packed linear layers. Each has its own task function, so they need not be stored alike."""

    def __init__(self, layers: Sequence[tuple[PackedLinear, PackedLinear]], threads: int) -> None:
        """`layers` are each expert's gate and up, and its down."""
        self._layers = layers  # They keep alive the weights whose addresses are in the table.
        self._matmuls = np.array([[pair[stage].matmul[0] for pair in layers] for stage in range(2)], matmul.MATMUL)
        self._width = int(self._matmuls["inputs"][0, 0])
        self._inner = int(self._matmuls["outputs"][0, 0])
        self._threads = threads

    def __call__(self, x: Tensor, routing: Routing, add_to: Tensor | None = None) -> Tensor:
        rows = x.numpy()
        expert_ids = routing.expert_ids.numpy()
        weights = routing.weights.numpy()
        out = activations(*rows.shape) if add_to is None else add_to.numpy()
        fits = rows.shape == out.shape == (len(expert_ids), self._width) and weights.shape == expert_ids.shape
        if not fits:  # The kernel checks no bounds.
            raise ValueError(f"cannot take {rows.shape} through experts of {self._width}, routed as {expert_ids.shape}")
        wide = activations(expert_ids.size, self._width)
        inner = activations(expert_ids.size, self._inner)
        add = int(add_to is not None)
        if not experts.run(self._matmuls, expert_ids, weights, rows, wide, inner, out, add, self._threads):
            raise ValueError(f"a token is routed to none of the {len(self._layers)} experts")
        return torch.from_numpy(out) if add_to is None else add_to
