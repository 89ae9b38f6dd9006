"""Mixes decoded sound down to one channel."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

_BLOCK = 1 << 16  # Values converted at once: a frame at a time costs more than decoding does.
_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_FEWEST_SAMPLES = 2048  # Fewer may be correlated by chance.
_STRIDE = 7  # One sample in so many is enough for a correlation.
_OPPOSED = -0.8  # Correlations. Between the two, a channel keeps its sign, so that a pause changes nothing.
_ALIGNED = 0.3


def mix_down(frames: Iterable[av.AudioFrame]) -> Iterator[Samples]:
    """Yields blocks of the mean of the channels. A channel that would cancel the loudest one is inverted first.

    FFmpeg's own mix changes the level, drops a channel of 5.1 and refuses layouts that it does not know.
    """
    for (name, count), run in itertools.groupby(frames, lambda each: (each.format.name, each.layout.nb_channels)):
        signs = np.ones(count, np.float32)
        for block in _blocks(run, name, count):
            channels = _levels(block)
            if count > 1 and channels.shape[1] >= _FEWEST_SAMPLES:
                signs = _signs(channels[:, ::_STRIDE], signs)
            yield (channels if signs.min() > 0 else channels * signs[:, None]).mean(axis=0)


def _blocks(frames: Iterable[av.AudioFrame], format_name: str, count: int) -> Iterator[NDArray[np.number]]:
    """Gathers frames of one sample format into blocks of [channels, samples]."""
    dtype = np.dtype(_TYPES[format_name.removesuffix("p")])  # A final "p" means one plane for each channel.
    parts = []
    size = 0
    for frame in frames:
        planes: Any = frame.planes  # `to_ndarray` knows no 64-bit integers.
        if format_name.endswith("p"):
            parts.append(np.array([np.frombuffer(plane, dtype, frame.samples) for plane in planes]))
        else:
            parts.append(np.frombuffer(planes[0], dtype, frame.samples * count).reshape(-1, count).T)
        if (size := size + parts[-1].size) >= _BLOCK:
            yield np.concatenate(parts, axis=1)
            parts = []
            size = 0
    if size:
        yield np.concatenate(parts, axis=1)


def _levels(block: NDArray[np.number]) -> Samples:
    """The same samples as floats from -1 to 1."""
    if block.dtype.kind == "f":
        levels = np.nan_to_num(block).clip(-1, 1)
    elif block.dtype.kind == "u":
        levels = block.astype(np.float32) / 128 - 1
    else:
        levels = block.astype(np.float32) / 2.0 ** (8 * block.itemsize - 1)
    return np.ascontiguousarray(levels, np.float32)


def _signs(channels: Samples, before: Samples) -> Samples:
    """The sign by which each of [channels, samples] adds to the loudest one, given the signs of the block before."""
    centred = channels - channels.mean(axis=1, keepdims=True)
    norms = np.sqrt(np.einsum("cs,cs->c", centred, centred))
    loudest = norms.argmax()
    products = np.einsum("cs,s->c", centred, centred[loudest])
    scales = norms * norms[loudest]
    signs = before.copy()
    signs[products < _OPPOSED * scales] = -before[loudest]
    signs[products > _ALIGNED * scales] = before[loudest]
    return signs if signs.max() > 0 else -signs
