"""Brings a deep image down to 8 bits.

Black is 0 and white is the file's highest level, as in a viewer, unless that would show next to nothing. A sensor's
counts, heights and temperatures use a small part of their range, or none of it, so that part is stretched instead.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triptych_encoder.decoding.images.samples import Depth, Samples

_SURVEY_PIXELS = 1 << 18
_STRIP_PIXELS = 1 << 18  # Converted at once.
_OUTLIER_SHARE = 0.001  # At each end: hot and dead pixels.
_LARGEST_LEVEL = 1e20  # Floats from here on mark missing values.
# As shares of white:
_DARK = 1 / 4  # The highest level of 14 bits in 16.
_FAINT = 1 / 8
_FAINT_IF_STATED = 1 / 32
_PAPER = 15 / 16  # A picture that is this light is a page, whose noise is not to be stretched.


class _Window(NamedTuple):
    """The levels that become 0 and 255."""

    black: float
    white: float


def to_eight_bits(image: Image.Image, depth: Depth, low_bytes: Callable[[], Image.Image]) -> Image.Image:
    """Converts a loaded deep image to L, LA, RGB or RGBA. It calls `low_bytes` only if the high ones do not do."""
    samples = Samples(image, dtype=depth.dtype)
    if depth.is_split:
        if depth.whites == (65535,) and depth.transparent is None and _is_exposed_in_high_bytes(samples):
            return image
        samples = Samples(image, low_bytes())
    window = _choose_window(_survey(samples, depth.transparent), depth)
    if depth.white_is_zero:
        window = _Window(window.white, window.black)
    mode = image.mode if image.mode in ("RGB", "RGBA") else "L"
    result = Image.new(mode if depth.transparent is None else f"{mode}A", image.size, None)
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        box = (0, top, image.width, min(top + rows, image.height))
        levels = samples.read(lambda each, box=box: each.crop(box))  # type: ignore[misc]
        result.paste(Image.fromarray(_scaled(levels, window, depth.transparent)), box)
    return result


def _is_exposed_in_high_bytes(samples: Samples) -> bool:
    darkest, lightest = _range(_survey(samples, None))
    return _is_exposed(darkest, lightest, 255, is_stated=False)


def _survey(samples: Samples, transparent: Any) -> NDArray[Any]:
    """An even sample of the pixels that are there and have a value, as [pixels, channels of colour]."""
    width, height = samples.image.size
    step = math.sqrt(max(1, width * height / _SURVEY_PIXELS))
    sides = (math.ceil(width / step), math.ceil(height / step))
    levels = samples.read(lambda each: each.resize(sides, Image.Resampling.NEAREST))
    pixels = levels.reshape(-1, levels.shape[-1])
    if pixels.shape[-1] == 4:
        return pixels[pixels[:, 3] > 0, :3]
    if transparent is not None:
        pixels = pixels[(pixels != transparent).any(-1)]
    return pixels[np.abs(pixels[:, 0]) < _LARGEST_LEVEL] if pixels.dtype.kind == "f" else pixels


def _range(pixels: NDArray[Any]) -> tuple[float, float]:
    """The darkest and the lightest level, without outliers unless they are all that there is to see."""
    if not pixels.size:
        return 0, 0
    darkest, lightest = np.quantile(pixels, [_OUTLIER_SHARE, 1 - _OUTLIER_SHARE], method="nearest").tolist()
    return (darkest, lightest) if darkest < lightest else (pixels.min().item(), pixels.max().item())


def _choose_window(pixels: NDArray[Any], depth: Depth) -> _Window:
    darkest, lightest = _range(pixels)
    white = next((level for level in depth.whites if lightest <= level), depth.whites[-1])
    is_one_colour = (pixels == pixels[:1]).all()
    was_eight_bits = white == 65535 and pixels.dtype.kind == "u" and not (pixels.astype(np.uint32) % 257).any()
    if is_one_colour or was_eight_bits or _is_exposed(darkest, lightest, white, depth.is_stated):
        return _Window(0, white)
    return _Window(darkest, lightest)


def _is_exposed(darkest: float, lightest: float, white: float, is_stated: bool) -> bool:
    """Whether these levels make a picture on the scale from 0 to `white`."""
    contrast = (lightest - darkest) / white
    if is_stated:
        return lightest >= _PAPER * white or contrast >= _FAINT_IF_STATED
    if darkest < 0 or lightest > white:
        return False
    return lightest >= _PAPER * white or (lightest >= _DARK * white and contrast >= _FAINT)


def _scaled(levels: NDArray[Any], window: _Window, transparent: Any) -> NDArray[np.uint8]:
    """Maps [height, width, channels] to 8 bits, with any alpha last, in the shape that Pillow takes. NaN is black."""
    shades = levels[..., :3].astype(np.result_type(levels.dtype, np.float32))
    with np.errstate(over="ignore", invalid="ignore"):
        shades -= window.black
        shades *= 255 / (window.white - window.black)
    if levels.dtype.kind == "f":
        np.nan_to_num(shades, copy=False)
    pixels = shades.clip(0, 255, out=shades).round(out=shades).astype(np.uint8)
    if levels.shape[-1] == 4:
        return np.dstack([pixels, (levels[..., 3] >> 8).astype(np.uint8)])
    if transparent is not None:
        return np.dstack([pixels, (levels != transparent).any(-1) * np.uint8(255)])
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels
