"""The samples of a *deep* image, which is one whose levels are not simply 0 to 255, and what its file says of them."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT, TiffImageFile

from triptych_encoder.decoding.images import tiff
from triptych_encoder.decoding.images.raw_modes import change_raw_modes, raw_mode

_GDAL_NODATA = 42113
_USUAL_WHITES = (1, 255, 65535)  # Of floats and of 32-bit integers, whose files do not say.
_OTHER_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_WIDE_CHANNELS = ("RGB", "RGBA", "RGBX", "LA", "R", "G", "B", "A")


class Depth(NamedTuple):
    """What a deep file says about its samples."""

    whites: tuple[float, ...]  # The levels that may be white. It is the first that the picture stays within.
    is_stated: bool = False  # Whether the file gives that level, and not just the size of a sample.
    white_is_zero: bool = False
    transparent: float | tuple[int, ...] | None = None  # The level or colour of pixels that are not there.
    dtype: str | None = None  # The samples' type, where Pillow mistakes their sign.
    is_split: bool = False  # Whether Pillow keeps only the high byte of each sample, as it does of colour.


class Samples(NamedTuple):
    """A deep image's samples, as Pillow holds them."""

    image: Image.Image
    low_bytes: Image.Image | None = None
    dtype: str | None = None

    def read(self, select: Callable[[Image.Image], Image.Image]) -> NDArray[Any]:
        """The pixels that `select` takes from an image, as [height, width, channels]."""
        levels = np.atleast_3d(np.asarray(select(self.image)))
        if self.low_bytes:
            return levels.astype(np.uint16) << 8 | np.asarray(select(self.low_bytes))
        return levels.view(self.dtype) if self.dtype else levels


def prepare(image: ImageFile) -> Depth | None:
    """Makes a deep image load its samples unscaled, and returns its depth. An ordinary image gives None."""
    if isinstance(image, TiffImageFile):
        return _tiff_depth(image)
    if image.format == "PNG":
        return _png_depth(image)
    if image.format == "PPM" and image.tile[0].codec_name == "ppm":
        return _prepare_pnm(image)
    if image.mode == "F":
        return Depth(_USUAL_WHITES)
    return Depth((65535,)) if image.mode.startswith("I") else None


def load_low_bytes(image: ImageFile, load: Callable[[ImageFile], Image.Image]) -> Image.Image:
    """Loads the byte of each sample that Pillow drops, by telling it that the file has the other byte order."""
    prepare(image)
    if isinstance(image, TiffImageFile) and tiff.ignores_raw_mode(image):
        return Image.new(image.mode, image.size)
    if raw_mode(image) == "LA;16B":  # That has no twin, but its four bytes can pass for four channels.
        change_raw_modes(image, lambda _: "RGBA")
        _, grey, _, alpha = load(image).split()
        return Image.merge("RGBA", (grey, grey, grey, alpha))
    change_raw_modes(image, lambda mode: mode[:-3] + _OTHER_BYTE_ORDER[mode[-3:]])
    return load(image)


def _is_split(image: ImageFile) -> bool:
    channels, _, layout = raw_mode(image).partition(";")
    return channels in _WIDE_CHANNELS and layout in _OTHER_BYTE_ORDER


def _png_depth(image: ImageFile) -> Depth | None:
    if image.mode != "I;16" and not _is_split(image):
        return None
    depth = Depth((65535,), transparent=image.info.pop("transparency", None), is_split=_is_split(image))
    if (bits := image.info.get("significant_bits", 16)) in range(
        1, 16
    ):  # Writers should scale up to 16, but not all do.
        return depth._replace(whites=(2**bits - 1, 65535), is_stated=True)
    return depth


def _tiff_depth(image: TiffImageFile) -> Depth | None:
    tags = image.tag_v2
    bits = tags.get(BITSPERSAMPLE, (1,))[0]
    sample_format = tags.get(SAMPLEFORMAT, (tiff.UNSIGNED,))[0]
    if _is_split(image):
        return Depth((65535,), is_split=True)
    if image.mode == "L" and sample_format == tiff.SIGNED:
        depth = Depth((127,), dtype="int8")
    elif image.mode.startswith("I;16"):
        depth = Depth((2**bits - 1,), is_stated=bits < 16)
    elif image.mode == "I" and bits == 16:
        depth = Depth((1, 255, 32767))
    elif image.mode in ("I", "F"):
        depth = Depth(_USUAL_WHITES, dtype="uint32" if sample_format == tiff.UNSIGNED else None)
    else:
        return None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        depth = depth._replace(transparent=float(tags[_GDAL_NODATA]))
    return depth._replace(white_is_zero=tags.get(PHOTOMETRIC_INTERPRETATION) == tiff.WHITE_IS_ZERO)


def _prepare_pnm(image: ImageFile) -> Depth | None:
    """Takes a binary PNM with an unusual maximum from Pillow's decoder, which scales sample by sample in Python."""
    tile: Any = image.tile[0]
    channels, maximum = tile.args
    if channels not in ("L", "RGB"):
        return None
    mode = channels if maximum < 256 else {"L": "I;16B", "RGB": "RGB;16B"}[channels]
    image.tile = [tile._replace(codec_name="raw", args=mode)]
    return Depth((maximum,), is_stated=maximum < 65535, is_split=_is_split(image))
