"""Rotary position embeddings, on one axis or three."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from triptych_kernels import CannotLoad

_FIXED_SCALINGS = ("linear", "llama3", "yarn", "dynamic")  # "dynamic" changes only beyond the context length.


class Rotary:
    def __init__(self, config: Any, head_dim: int, device: torch.device) -> None:
        parameters, kind = config.rope_parameters, config.rope_parameters["rope_type"]
        if kind in ("default", "mrope"):
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies, self._scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        elif kind in _FIXED_SCALINGS:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[kind](config)
        else:
            raise CannotLoad(f"the rotary scaling {kind} is not supported")
        self._frequencies = frequencies.to(device)
        self._axes = _axes(config.model_type, parameters, len(frequencies)).to(device)

    def __call__(self, positions: Tensor) -> Tensor:
        """[3, tokens] to float32 [tokens, head_dim]: each token's cosines, then its sines."""
        angles = positions.T.index_select(1, self._axes) * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self._scale)


def _axes(model_type: str, parameters: Mapping[str, Any], frequencies: int) -> Tensor:
    """Which axis each frequency turns with."""
    axes = torch.zeros(frequencies, dtype=torch.long)
    if model_type.startswith("qwen3_vl"):
        _, rows, columns = parameters.get("mrope_section", (24, 20, 20))
        axes[1 : 3 * rows : 3], axes[2 : 3 * columns : 3] = 1, 2
    elif "mrope_section" in parameters:
        time, rows, _ = parameters["mrope_section"]
        axes[time : time + rows], axes[time + rows :] = 1, 2
    return axes
