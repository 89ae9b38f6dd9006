"""Runs torch's linear layers, patch convolutions and layer norms as kernels, with their formats and adapters."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from triptych_encoder.towers.scope import Scope
from triptych_kernels import CannotLoad

Forward = Callable[[Tensor], Tensor]


def load_with_kernels(module: Any, scope: Scope) -> bool:
    """Loads the module from `scope` if it is one kernel, and says whether it is.

    It keeps its place and attributes. Its weight becomes empty, for code that asks for that one's type or device.
    """
    top = replace(scope, name="")
    dtype = scope.kernels.dtype
    if type(module) is nn.Linear:
        forward = _by_rows(scope.linear(shape=(module.out_features, module.in_features)), dtype)
    elif _is_patch_convolution(module):
        shape = tuple(module.weight.shape)
        layer = top.convolution(scope.name, shape, range(1, len(shape)))
        forward = _patch_convolution(_by_rows(layer, dtype), module.kernel_size)
    elif type(module) is nn.LayerNorm and module.bias is not None and module.bias.dim() == 1:
        forward = _by_rows(top.layer_norm(scope.name, len(module.bias), module.eps), dtype)
    else:
        return False
    if module.bias is not None:
        scope.tensor("bias", len(module.bias))
    elif f"{scope.name}.bias" in scope.weights and scope.tensor("bias", len(module.weight)).any():
        raise CannotLoad(f"the checkpoint has tensors that its architecture does not use: {scope.name}.bias")
    module.forward = forward
    module.weight = nn.Parameter(scope.kernels.place(torch.empty(0)), requires_grad=False)
    module.bias = None
    return True


def _is_patch_convolution(module: Any) -> bool:
    return (
        type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
        and module.stride == module.kernel_size
        and (module.padding == "valid" or not any(module.padding))
        and set(module.dilation) == {1}
        and module.groups == 1
    )


def _by_rows(layer: Forward, dtype: torch.dtype) -> Forward:
    def forward(x: Tensor) -> Tensor:
        return layer(x.reshape(-1, x.shape[-1]).to(dtype).contiguous()).view(*x.shape[:-1], -1)

    return forward


def _patch_convolution(linear: Forward, patch: tuple[int, ...]) -> Forward:
    def forward(x: Tensor) -> Tensor:
        """[batch, channels, *extent] to [batch, outputs, *patches]."""
        for axis, side in enumerate(patch, 2):
            x = x.unfold(axis, side, side)
        return linear(x.movedim(1, 1 + len(patch)).flatten(1 + len(patch))).movedim(-1, 1)

    return forward
