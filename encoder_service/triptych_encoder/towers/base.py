"""What the encoder needs from a model's tower."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from triptych_common.media import Size

Tile = NDArray[Any]
"""The unit that a tower encodes independently, and so the unit of batching, caching and streaming.

It is a square of an image, a whole image, a pair of frames or a window of samples.
"""


class Abandoned(Exception):
    """Nobody waits for the batch any more."""


class Source(Protocol):
    """A decoded item. Reading forward is cheap."""

    original: Size

    def picture(self, frame: int = 0) -> Image.Image:
        """Upright, in RGB."""

    def samples(self, window: range) -> NDArray[np.float32]: ...


class Tower(Protocol):
    hidden_size: int
    num_blocks: int
    tensor_names: Sequence[str] = ("embeddings",)  # A row is these side by side, each of `hidden_size`.

    def embeddings_per_tile(self, size: Size) -> list[int]:
        """How many rows each tile of an item at `size` gives."""

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        """The tiles with these numbers, which ascend. Safe on any thread."""

    def blank_tile(self, largest: bool) -> Tile:
        """The smallest or largest that `run` can be given, for warming up."""

    def typical_tile(self) -> tuple[Tile, int]:
        """A blank tile of the size that most media gives, and its billed tokens."""

    def warm_up(self) -> None:
        """Compiles the CPU's kernels by running one block, which meets all of them."""
        with contextlib.suppress(Abandoned):
            self.run([self.blank_tile(largest=False)], iter([True, False]).__next__)

    def activation_bytes(self, tile: Tile) -> int:
        """The memory that `run` needs for this tile."""

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        """Each tile's rows, on the CPU. Raises Abandoned soon after `wanted` turns false."""
