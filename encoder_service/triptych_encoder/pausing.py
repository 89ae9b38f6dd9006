"""Lets the cutting of audio or video take turns with other jobs."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triptych_encoder.decoding.containers import check_wanted
from triptych_encoder.towers.base import Source


class PausingSource(Source):
    """A source that calls a lane's `wanted` before each read, and raises CancelledError once that is false."""

    def __init__(self, source: Source, wanted: Callable[[], bool]) -> None:
        self.original = source.original
        self._source = source
        self._wanted = wanted

    def picture(self, frame: int = 0) -> Image.Image:
        check_wanted(self._wanted)
        return self._source.picture(frame)

    def samples(self, window: range) -> NDArray[np.float32]:
        check_wanted(self._wanted)
        return self._source.samples(window)
