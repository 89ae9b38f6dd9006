"""What the encoder needs from a model's tower."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from triptych_common.media import Size

Tile = NDArray[np.uint8]
"""The unit that a tower encodes independently, and so the unit of batching, caching and streaming."""


class Abandoned(Exception):
    """Nobody waits for the batch any more."""


class Tower(Protocol):
    hidden_size: int

    def tile_rows(self, size: Size) -> list[int]:
        """How many rows each tile of an image scaled to `size` gives."""

    def cut(self, image: Image.Image, size: Size) -> list[Tile]:
        """Safe on any thread."""

    def activation_bytes(self, tile: Tile) -> int:
        """The memory that `run` needs for this tile."""

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        """Each tile's rows, on the CPU. Raises Abandoned soon after `wanted` turns false."""
