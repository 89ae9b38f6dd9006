"""The weights that each rank and the encoder hold, and their bytes once loaded."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from triptych_common.errors import StartupError
from triptych_common.models.quantization import Scheme
from triptych_common.settings import LlmSettings
from triptych_kernels import CannotLoad
from triptych_kernels.packed_weight import SHORTEST_RUN
from triptych_kernels.quantization import int8_bytes
from triptych_llm.layers.parallel import TensorParallel
from triptych_llm.serving.capacity.planning.backend import Backend
from triptych_llm.serving.capacity.planning.model import Kind, ModelOutline, Parameter

# How layers/linear.py divides the decoders' linear modules. The others, and tables, are divided by their rows.
_HEAD_PARALLEL = (".q_proj", ".k_proj", ".v_proj")
_ROUTERS = (".mlp.gate", ".shared_expert_gate", ".router.proj")
_REPLICATED = (*_ROUTERS, ".per_layer_model_projection", ".per_layer_input_gate", ".per_layer_projection")
ROW_PARALLEL = (".o_proj", ".out_proj", ".down_proj", ".fc2")


class Weight(NamedTuple):
    """A device's part of a parameter."""

    part: Parameter
    num_bytes: int
    is_packed: bool  # Quantized by the checkpoint or by --quantization.

    @property
    def num_elements(self) -> int:
        return self.part.num_experts * self.part.rows * self.part.columns

    def share_read(self, num_tokens: int) -> float:
        """The share of its bytes that a step of so many tokens reads, if they choose their experts at random."""
        return 1 - (1 - self.part.experts_per_token / self.part.num_experts) ** num_tokens


def rank_weights(model: ModelOutline, settings: LlmSettings, backend: Backend, rank: int) -> list[Weight]:
    """Raises StartupError if the decoder cannot be divided among --tensor-parallel-size ranks."""
    parallel = TensorParallel(rank, settings.tensor_parallel_size)
    spec = model.cache_spec(parallel.size)
    head_dims = {f".layers.{cache.layer}.": cache.kind.heads.dim for cache in spec.self_layers}

    def head_dim(module: str) -> int:
        return next((dim for layer, dim in head_dims.items() if layer in module), spec.heads.dim)

    try:
        parts = [_own_part(each, parallel, head_dim(each.module)) for each in model.decoder_parameters]
    except CannotLoad as error:
        raise StartupError(str(error)) from None
    tables = backend._replace(weight_dtype=backend.table_dtype)
    return [_loaded(part, settings, tables if part.kind is Kind.TABLE else backend, parallel.size) for part in parts]


def tower_weights(model: ModelOutline, settings: LlmSettings, backend: Backend) -> list[Weight]:
    return [_loaded(each, settings, backend) for each in model.tower_parameters]


def total_bytes(weights: Iterable[Weight]) -> int:
    return sum(weight.num_bytes for weight in weights)


def _own_part(whole: Parameter, parallel: TensorParallel, head_dim: int) -> Parameter:
    what = f"features of {whole.module}"
    if whole.kind is Kind.OTHER or whole.module.endswith(_REPLICATED):
        return whole
    if whole.module.endswith(_HEAD_PARALLEL):
        return whole._replace(rows=_length(parallel.own_head_features(whole.rows, head_dim)))
    if not whole.module.endswith(ROW_PARALLEL):
        return whole._replace(rows=_length(parallel.own_features(whole.rows, what)))
    if whole.kind is Kind.BIAS:
        return whole._replace(rows=0) if parallel.rank else whole
    return whole._replace(columns=_length(parallel.own_features(whole.columns, what)))


def _length(features: slice) -> int:
    return features.stop - features.start


def _loaded(part: Parameter, settings: LlmSettings, backend: Backend, num_ranks: int = 1) -> Weight:
    count = part.num_experts
    if part.scheme:
        return Weight(part, count * _packed_bytes(part, part.scheme, num_ranks), is_packed=True)
    if settings.quantization == "int8" and part.kind in (Kind.LINEAR, Kind.CONVOLUTION):
        return Weight(part, count * int8_bytes(part.rows, part.columns), is_packed=True)
    return Weight(part, count * part.rows * part.columns * backend.weight_dtype.itemsize, is_packed=False)


def _packed_bytes(part: Parameter, scheme: Scheme, num_ranks: int) -> int:
    """With act-order, a rank's inputs hold some of every group. So it keeps all the scales, and pads each group."""
    if not (scheme.act_order and scheme.group_size and num_ranks > 1 and part.module.endswith(ROW_PARALLEL)):
        return scheme.matrix_bytes(part.rows, part.columns)
    num_groups = part.columns * num_ranks / scheme.group_size
    padded_size = round(scheme.group_size / num_ranks + (SHORTEST_RUN - 1) / 2)  # On average.
    return dataclasses.replace(scheme, group_size=padded_size).matrix_bytes(part.rows, round(num_groups * padded_size))
