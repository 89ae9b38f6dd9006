"""The plain PyTorch twins of the experts' kernels."""

from collections.abc import Iterable

import torch
from torch import Tensor

from triptych_kernels.experts import ExpertWeights, Routing
from triptych_kernels.interface import Activation, Kernels


def route(logits: Tensor, top_k: int, normalize: bool) -> Routing:
    weights, expert_ids = logits.softmax(1, dtype=torch.float32).topk(top_k)
    return Routing(expert_ids, weights / weights.sum(1, keepdim=True) if normalize else weights)


class ReferenceExperts:
    """An `ExpertBank` that runs one expert after another on its tokens. It waits for the device to learn which."""

    def __init__(self, kernels: Kernels, experts: Iterable[ExpertWeights], activation: Activation) -> None:
        self._experts = [(kernels.linear(gate_up, None, activation), kernels.linear(down)) for gate_up, down in experts]

    def __call__(self, x: Tensor, routing: Routing, add_to: Tensor | None = None) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        counts = routing.expert_ids.flatten().bincount().tolist()
        choices_by_expert = routing.expert_ids.flatten().argsort(stable=True).split(counts)
        for (gate_up, down), choices in zip(self._experts, choices_by_expert, strict=False):
            if len(choices):
                tokens = choices // routing.expert_ids.shape[1]
                total.index_add_(0, tokens, down(gate_up(x[tokens])) * routing.weights.flatten()[choices, None])
        return total.to(x.dtype) if add_to is None else add_to.add_(total)
