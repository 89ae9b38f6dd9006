"""The interface of a tower: the network that turns a model's images, video or audio into embeddings."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from triptych_common.media import Size
from triptych_encoder.towers.adapters import TowerAdapters

Tile: TypeAlias = Any
"""The unit that a tower encodes independently, and so the unit of batching, caching and streaming.

It is a square of an image, a whole image, a pair of frames or a window of samples. It has `nbytes`, and is made of
arrays and plain values, by which it is cached. So it holds all that its embeddings depend on, and no more.
"""


class Abandoned(Exception):
    """Raised by a tower that stops early because nobody waits for its batch any more."""


class Source(Protocol):
    """A decoded media item, from which tiles are cut. Reading forward is cheap, and going back may decode again."""

    original: Size

    def picture(self, frame: int = 0) -> Image.Image:
        """The image, or that frame of the video, upright and in RGB."""

    def samples(self, window: range) -> NDArray[np.float32]:
        """That stretch of the recording, in mono at SAMPLE_RATE."""


class Tower(Protocol):
    """A vision or audio encoder with its projector. It cuts media into tiles, and encodes batches of tiles."""

    hidden_size: int
    num_blocks: int
    adapters: TowerAdapters  # `run` computes with the one that is applied.
    tensor_names: Sequence[str] = ("embeddings",)  # `run` gives these side by side, each `hidden_size` wide.

    def embeddings_per_tile(self, size: Size) -> list[int]:
        """The number of embeddings that each tile of an item at `size` gives."""

    def cut(self, source: Source, size: Size, numbers: Sequence[int]) -> list[Tile]:
        """Resizes an item to `size`, and returns its tiles with these numbers, which ascend. Safe on any thread."""

    def blank_tile(self, largest: bool) -> Tile:
        """A blank tile of the smallest or largest size that `run` can be given, for warming up."""

    def typical_tile(self) -> tuple[Tile, int]:
        """A blank tile of the size that most media gives, and its billed tokens."""

    def warm_up(self) -> None:
        """Compiles the CPU's kernels by running one block, which meets all of them."""
        with contextlib.suppress(Abandoned):
            self.run([self.blank_tile(largest=False)], iter([True, False]).__next__)

    def activation_bytes(self, tile: Tile) -> int:
        """The memory that `run` needs for this tile."""

    def run(self, tiles: Sequence[Tile], wanted: Callable[[], bool]) -> list[Tensor]:
        """Encodes a batch, and returns each tile's embeddings on the CPU.

        It calls `wanted` before each block, and raises Abandoned if that returns false.
        """
