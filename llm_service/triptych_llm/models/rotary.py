"""Rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from triptych_kernels import CannotLoad

_FIXED_SCALINGS = ("linear", "llama3", "yarn", "dynamic")  # "dynamic" changes only beyond the context length.


def rotation_table(config: Any, head_dim: int) -> Tensor:
    """Float32 [positions, head_dim]: each position's cosines, then its sines."""
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    elif kind in _FIXED_SCALINGS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise CannotLoad(f"the rotary scaling {kind} is not supported")
    angles = torch.outer(torch.arange(config.max_position_embeddings, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale
