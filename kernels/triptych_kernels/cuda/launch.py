"""What the plans of a step share: the widths of tiles, and the integers that their kernels read."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.paged_batch import Integers

SMALLEST_DOT = 16
_PADDING = np.zeros(3, np.int32)

Upload = Callable[[Tensor], Tensor]


class Card(NamedTuple):
    """What launch shapes depend on."""

    multiprocessors: int
    is_hopper: bool  # It has 227 KiB of shared memory. Tiles for any other fit the 99 KiB of consumer cards.


@functools.cache
def card_of(device: torch.device) -> Card:
    """Triton's interpreter counts as a small card."""
    if device.type != "cuda":
        return Card(4, is_hopper=False)
    major, _ = torch.cuda.get_device_capability(device)
    return Card(torch.cuda.get_device_properties(device).multi_processor_count, is_hopper=major == 9)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dot_width(size: int) -> int:
    """The least side of a tile that holds `size`, and that `tl.dot` takes."""
    return max(SMALLEST_DOT, power_of_two(size))


class PlanArrays:
    """Arrays that go to the card in one transfer. Each stays 16-byte aligned, or Triton would compile again."""

    def __init__(self, arrays: Sequence[Integers], upload: Upload) -> None:
        self._upload = upload
        parts = _aligned(arrays)
        self._memory = self._uploaded(parts)
        self.tensors = self._memory.split_with_sizes([len(part) for part in parts])

    def overwrite(self, arrays: Sequence[Integers]) -> None:
        """In the same memory, which a CUDA graph reads. The arrays have the same sizes, but the last may be smaller."""
        uploaded = self._uploaded(_aligned(arrays))
        self._memory[: len(uploaded)].copy_(uploaded)

    def _uploaded(self, parts: Sequence[Integers]) -> Tensor:
        return self._upload(torch.from_numpy(np.concatenate(parts, dtype=np.int32)))


def _aligned(arrays: Sequence[Integers]) -> list[Integers]:
    return [np.concatenate([array.ravel(), _PADDING[: -array.size % 4]]) for array in arrays]
