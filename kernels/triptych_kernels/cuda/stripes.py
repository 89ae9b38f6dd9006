"""The order in which a card keeps a quantized weight's codes.

A *block* of BLOCK columns is cut into as many *stripes* as a 16-bit word has codes, and its nth word holds the nth code
of each. So one shift and one mask take a whole stripe out of the block's words, two codes to a register, already where
the tensor cores want them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.packed_weight import BITS, PackedWeight

BLOCK = 128

_BYTES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class StripedWeight(PackedWeight):
    """A weight whose `codes` are words, which only the Triton kernels can read."""

    runs_per_group: int | None

    @classmethod
    def of_packed(cls, weight: PackedWeight, device: torch.device) -> "StripedWeight":
        placed = weight.to(device)
        fields: dict[str, Any] = vars(placed) | {"codes": as_words(placed.codes, BITS[weight.encoding])}
        return cls(**fields, runs_per_group=runs_per_group([weight.groups]))


def runs_per_group(groups: Sequence[Tensor]) -> int | None:
    """Given some weights' `groups`, how many runs every group but a last one has, or None if they differ."""
    count = max(1, int((groups[0] == 0).sum()))
    regular = torch.arange(len(groups[0])) // count
    return count if all(torch.equal(each.long(), regular) for each in groups) else None


def as_words(codes: Tensor, bits: int) -> Tensor:
    """A `PackedWeight`'s codes, or a stack of those, as int16 words. The last block of a row is padded with zeros."""
    block_bytes = BLOCK * bits // 8
    padding = -codes.shape[-1] % block_bytes
    rows = codes.flatten(0, -2)
    striped_rows = rows.new_empty(len(rows), rows.shape[1] + padding)
    height = max(1, _BYTES_AT_ONCE // rows.shape[1])
    for source, home in zip(rows.split(height), striped_rows.split(height), strict=True):
        blocks = functional.pad(source, (0, padding)).reshape(-1, block_bytes)
        if bits == 4:  # The stripes 0 and 1 share a word's low byte, and 2 and 3 its high one.
            stripes = torch.stack([blocks & 15, blocks >> 4], dim=2).view(len(blocks), 2, 2, -1)
            blocks = stripes[:, :, 0] | stripes[:, :, 1] << 4
        home.view(-1, block_bytes // 2, 2).copy_(blocks.view(len(blocks), 2, -1).mT)
    return striped_rows.view(torch.int16).unflatten(0, codes.shape[:-1])
