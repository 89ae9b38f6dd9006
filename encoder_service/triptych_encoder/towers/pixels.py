"""From 8-bit pixels to a tower's patches."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from triptych_kernels import Kernels


def fold(grids: Tensor, side: int) -> Tensor:
    """[n, height, width, channels] to [squares, side * side, channels], both in reading order."""
    squares = grids.unflatten(1, (-1, side)).unflatten(3, (-1, side)).transpose(2, 3)
    return squares.reshape(-1, side * side, grids.shape[-1]).contiguous()


class Normalizer:
    """Looks up the processor's value for each level and channel, which is exact and one pass."""

    def __init__(self, processor: Mapping[str, Any], kernels: Kernels) -> None:
        scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
        levels = (torch.arange(256, dtype=torch.float64) * scale).float()[:, None].expand(-1, 3)
        if processor.get("do_normalize", True):
            mean, deviation = (torch.tensor(processor.get(key, 0.5)) for key in ("image_mean", "image_std"))
            levels = (levels - mean) / deviation
        self._levels = kernels.place(levels.flatten())
        self._channels = torch.arange(3, device=kernels.device, dtype=torch.int32)

    def __call__(self, patches: Tensor) -> Tensor:
        """[patches, ..., 3] on any device to one row a patch."""
        indices = patches.to(self._levels.device).int().mul_(3).add_(self._channels)
        return self._levels.index_select(0, indices.flatten()).view(len(patches), -1)
