"""Gated DeltaNet: linear attention, which keeps a state of fixed size. Ranks divide it by heads."""

from typing import Any

import torch
from torch import Tensor

from triptych_kernels import CannotLoad, DeltaHeads, DeltaWeights
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import LayerCache
from triptych_llm.layers.linear import Linear, RowParallelLinear
from triptych_llm.layers.parallel import TensorParallel
from triptych_llm.layers.scope import Scope


def delta_heads(config: Any) -> DeltaHeads:
    """Those of all ranks together."""
    key_heads = config.linear_num_key_heads
    value_heads = config.linear_num_value_heads
    if value_heads % key_heads:
        raise CannotLoad(f"Gated DeltaNet's {key_heads} key heads cannot share its {value_heads} value heads evenly")
    return DeltaHeads(
        key_heads, value_heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    )


class GatedDeltaNet:
    """One matmul gives q, k, v, z, b and a. The kernels take those through the convolution, delta rule and norm."""

    def __init__(self, config: Any, scope: Scope, cache: LayerCache) -> None:
        heads = delta_heads(config)
        width = config.hidden_size
        scope.check_shapes(
            in_proj_qkv=(heads.conv_width, width),
            in_proj_z=(heads.value_width, width),
            in_proj_b=(heads.value, width),
            in_proj_a=(heads.value, width),
            out_proj=(width, heads.value_width),
        )
        own_channels = _own_channels(heads, scope.parallel)
        own_values = scope.parallel.own_head_features(heads.value_width, heads.value_dim)
        own_heads = scope.parallel.own_head_features(heads.value, 1)

        parts = [("in_proj_qkv", rows) for rows in own_channels]
        parts += [("in_proj_z", own_values), ("in_proj_b", own_heads), ("in_proj_a", own_heads)]
        self.in_proj = Linear(scope, [((scope / module).name, (rows,)) for module, rows in parts])
        self.out_proj = RowParallelLinear(scope, "out_proj")

        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(scope.kernels.device, torch.float32, copy=True).contiguous()

        conv1d = scope.tensor("conv1d.weight", heads.conv_width, 1, heads.conv_size)
        self.weights = DeltaWeights(
            conv=placed(torch.cat([conv1d[channels, 0] for channels in own_channels]).T),
            rates=placed(scope.tensor("A_log", heads.value)[own_heads]).exp(),
            dt_bias=placed(scope.tensor("dt_bias", heads.value)[own_heads]),
            norm=placed(scope.tensor("norm.weight", heads.value_dim)),
            eps=config.rms_norm_eps,
        )
        self.cache = cache

    def __call__(self, x: Tensor, batch: ForwardBatch, residual: Tensor) -> None:
        recur = batch.plans[self.cache.kind]
        mixed = recur(self.in_proj(x, batch.adapters), self.weights, batch.kv_caches[self.cache])
        self.out_proj(mixed, batch.adapters, residual)


def _own_channels(heads: DeltaHeads, parallel: TensorParallel) -> list[slice]:
    """Where this rank's queries, keys and values are among those of all ranks."""
    keys = parallel.own_head_features(heads.key_width, heads.key_dim)
    values = parallel.own_head_features(heads.value_width, heads.value_dim)
    starts = (0, keys), (heads.key_width, keys), (2 * heads.key_width, values)
    return [slice(start + own.start, start + own.stop) for start, own in starts]
