"""The layouts of deep TIFFs that Pillow can unpack, but does not know or mistakes."""

from PIL import TiffImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, II, MM, PLANAR_CONFIGURATION, TiffImageFile

from triptych_encoder.decoding.images.raw_modes import change_raw_modes

UNSIGNED = 1
SIGNED = 2
FLOAT = 3
WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_SEPARATE_PLANES = 2

_GREY_LAYOUTS = {  # Pillow's mode and raw mode, by byte order, sample format and bits.
    (II, UNSIGNED, 12): ("I;16", "I;12"),
    (MM, UNSIGNED, 12): ("I;16", "I;12"),
    (MM, UNSIGNED, 16): ("I;16B", "I;16B"),
    (MM, UNSIGNED, 32): ("I", "I;32B"),
    (II, FLOAT, 64): ("F", "F;64F"),
    (MM, FLOAT, 64): ("F", "F;64BF"),
}
_NATIVE = {"I;16BS": "I;16NS", "I;32B": "I;32N", "I;32BS": "I;32NS", "F;32BF": "F;32NF", "F;64BF": "F;64NF"}


def register_layouts() -> None:
    for (order, sample_format, bits), modes in _GREY_LAYOUTS.items():
        for photometric in (WHITE_IS_ZERO, _BLACK_IS_ZERO):
            TiffImagePlugin.OPEN_INFO.setdefault((order, photometric, (sample_format,), 1, (bits,), ()), modes)


def correct_raw_modes(image: TiffImageFile) -> None:
    """Corrects the raw modes that would turn a deep picture into noise."""
    if image.use_load_libtiff:  # It gives the samples in this machine's byte order.
        change_raw_modes(image, lambda mode: _NATIVE.get(mode, mode))
    elif image.tag_v2.get(BITSPERSAMPLE, (1,))[0] == 16:  # Pillow takes separate planes of colour to have 8 bits.
        depth = ";16L" if image.tag_v2.prefix == II else ";16B"
        change_raw_modes(image, lambda mode: mode + depth if mode in ("R", "G", "B", "A") else mode)


def ignores_raw_mode(image: TiffImageFile) -> bool:
    """Whether Pillow unpacks the file in one way only, as it does compressed planes of colour."""
    return image.use_load_libtiff and image.tag_v2.get(PLANAR_CONFIGURATION) == _SEPARATE_PLANES
