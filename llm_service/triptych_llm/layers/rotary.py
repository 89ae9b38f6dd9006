"""Rotary position embeddings, on one axis or three."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from triptych_kernels import CannotLoad

_FIXED_SCALINGS = ("linear", "llama3", "yarn", "proportional", "dynamic")  # The last changes only beyond the context.


class RotaryEmbedding:
    """Turns positions into a rotation: float32 [tokens, rotary_dim], each token's cosines and then its sines."""

    def __init__(
        self,
        config: Any,
        rotary_dim: int,
        axis_of: Callable[[int], int],
        device: torch.device,
        layer_type: str | None = None,
    ) -> None:
        """`rotary_dim` is how much of a head turns: all of it, or the config's `partial_rotary_factor` of it.

        `axis_of` says which of a token's three positions the nth frequency turns with. `layer_type` chooses among the
        parameters of a config that has them for each type of layer.
        """
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        rope_type = parameters["rope_type"]
        if rope_type in ("default", "mrope"):
            exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
            frequencies = 1.0 / parameters["rope_theta"] ** exponents
            self._scale = 1.0
        elif rope_type in _FIXED_SCALINGS:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
        else:
            raise CannotLoad(f"the rotary scaling {rope_type} is not supported")
        if 2 * len(frequencies) != rotary_dim:  # The kernels check no bounds.
            raise CannotLoad(f"the config turns {2 * len(frequencies)} of a head's features, not {rotary_dim}")
        self._frequencies = frequencies.to(device)
        self._axes = torch.tensor([axis_of(number) for number in range(len(frequencies))], device=device)

    def __call__(self, positions: Tensor) -> Tensor:
        """`positions` is [3, tokens]."""
        angles = positions.T.index_select(1, self._axes) * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self._scale)


def consecutive_axis(frequency: int, sections: Sequence[int]) -> int:
    """Time, row and column each take a consecutive section of the frequencies."""
    time, rows, _ = sections
    return int(frequency >= time) + int(frequency >= time + rows)


def interleaved_axis(frequency: int, sections: Sequence[int]) -> int:
    """The frequencies cycle through time, row and column. Those left over take time."""
    axis = frequency % 3
    return axis if frequency < 3 * sections[axis] else 0


class NoRotation:
    """The rotation that changes nothing, for a model with learned positions."""

    def __init__(self, head_dim: int, device: torch.device) -> None:
        self._one_token = torch.tensor([1.0, 0.0], device=device).repeat_interleave(head_dim // 2)

    def __call__(self, positions: Tensor) -> Tensor:
        return self._one_token.repeat(positions.shape[1], 1)
