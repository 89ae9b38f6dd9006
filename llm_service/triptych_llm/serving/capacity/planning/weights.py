"""The weights that each rank and the encoder hold, and their bytes once loaded."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import torch

from triptych_common.errors import as_startup_error
from triptych_common.models.quantization import Scheme
from triptych_common.settings import LlmSettings
from triptych_kernels import CannotLoad, DeltaHeads, Heads
from triptych_kernels.packed_weight import SHORTEST_RUN
from triptych_kernels.quantization import int8_bytes
from triptych_kernels.rounding import rounded_bytes
from triptych_llm.layers.parallel import TensorParallel
from triptych_llm.serving.capacity.planning.backend import Backend
from triptych_llm.serving.capacity.planning.model import Kind, ModelOutline, Parameter
from triptych_llm.serving.capacity.planning.sharding import HEAD_PARALLEL, REPLICATED, ROUTERS, ROW_PARALLEL


class Weight(NamedTuple):
    """A device's part of a parameter."""

    part: Parameter
    num_bytes: int
    is_packed: bool  # Quantized by the checkpoint or by a flag.

    @property
    def num_elements(self) -> int:
        return self.part.experts.num_experts * self.part.rows * self.part.columns


def rank_weights(model: ModelOutline, settings: LlmSettings, backend: Backend, rank: int) -> list[Weight]:
    """Raises StartupError if the decoder cannot be divided among --tensor-parallel-size ranks."""
    parallel = TensorParallel(rank, settings.tensor_parallel_size)
    spec = model.cache_spec(parallel.size)
    heads: dict[int | None, Heads | DeltaHeads] = {cache.layer: cache.kind.heads for cache in spec.layers}
    with as_startup_error(CannotLoad):
        parts = [_own_part(each, parallel, heads.get(each.layer, spec.heads)) for each in model.decoder_parameters]
    return [_in_decoder(part, settings, backend) for part in parts]


def tower_weights(model: ModelOutline, settings: LlmSettings, backend: Backend) -> list[Weight]:
    matmuls = (Kind.LINEAR, Kind.CONVOLUTION)
    return [
        _loaded(each, settings, backend, backend.weight_dtype, each.kind in matmuls) for each in model.tower_parameters
    ]


def total_bytes(weights: Iterable[Weight]) -> int:
    return sum(weight.num_bytes for weight in weights)


def _own_part(whole: Parameter, parallel: TensorParallel, heads: Heads | DeltaHeads) -> Parameter:
    """`heads` are this rank's, in the parameter's layer."""
    what = f"features of {whole.module}"
    if whole.kind is Kind.OTHER or whole.module.endswith(REPLICATED):
        return whole
    if isinstance(heads, DeltaHeads) and whole.module.endswith((".in_proj_qkv", ".conv1d")):
        return whole._replace(rows=heads.conv_width)
    if isinstance(heads, Heads) and whole.module.endswith(HEAD_PARALLEL):
        return whole._replace(rows=_length(parallel.own_head_features(whole.rows, heads.dim)))
    if not whole.module.endswith(ROW_PARALLEL):
        return whole._replace(rows=_length(parallel.own_features(whole.rows, what)))
    if whole.kind is Kind.BIAS:
        return whole._replace(rows=0) if parallel.rank else whole
    return whole._replace(columns=_length(parallel.own_features(whole.columns, what)))


def _length(features: slice) -> int:
    return features.stop - features.start


def _in_decoder(part: Parameter, settings: LlmSettings, backend: Backend) -> Weight:
    """No flag rounds a router, and Gated DeltaNet's convolution is kept in float32."""
    may_round = part.kind is Kind.LINEAR and not part.module.endswith(ROUTERS)
    dtype = {Kind.TABLE: backend.table_dtype, Kind.CONVOLUTION: torch.float32}.get(part.kind, backend.weight_dtype)
    return _loaded(part, settings, backend, dtype, may_round, settings.tensor_parallel_size)


def _loaded(
    part: Parameter, settings: LlmSettings, backend: Backend, dtype: torch.dtype, may_round: bool, num_ranks: int = 1
) -> Weight:
    """A CPU is taken to have the instructions that --activations needs."""
    count = part.experts.num_experts
    activations = settings.activations if may_round and backend.name == "cpu" else None
    if activations == "int8" and (not part.scheme or part.scheme.bits == 8):
        return Weight(part, count * rounded_bytes(part.rows, part.columns), is_packed=True)
    if part.scheme:
        return Weight(part, count * _packed_bytes(part, part.scheme, num_ranks), is_packed=True)
    if may_round and settings.quantization == "int8":
        return Weight(part, count * int8_bytes(part.rows, part.columns), is_packed=True)
    item_bytes = torch.bfloat16.itemsize if activations else dtype.itemsize
    return Weight(part, count * part.rows * part.columns * item_bytes, is_packed=False)


def _packed_bytes(part: Parameter, scheme: Scheme, num_ranks: int) -> int:
    """With act-order, a rank's inputs hold some of every group. So it keeps all the scales, and pads each group."""
    if not (scheme.act_order and scheme.group_size and num_ranks > 1 and part.module.endswith(ROW_PARALLEL)):
        return scheme.matrix_bytes(part.rows, part.columns)
    num_groups = part.columns * num_ranks / scheme.group_size
    padded_size = round(scheme.group_size / num_ranks + (SHORTEST_RUN - 1) / 2)  # On average.
    return dataclasses.replace(scheme, group_size=padded_size).matrix_bytes(part.rows, round(num_groups * padded_size))
