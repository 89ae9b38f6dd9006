"""What an image's header tells about the work of decoding it."""

from typing import NamedTuple

from PIL import ImageMode
from PIL.ImageFile import ImageFile

from triptych_encoder.decoding.images import samples
from triptych_encoder.decoding.images.opening import open_image, refusing

RGB_BYTES = 4  # Of a pixel, which Pillow pads.

# The bytes for each pixel that a format's library holds beside Pillow's image, at most.
_LIBRARY_BYTES = {"WEBP": 12, "AVIF": 12, "HEIF": 12, "JPEG2000": 20, "TIFF": 8}
_PROGRESSIVE_BYTES = 6  # A JPEG's coefficients.


class Header(NamedTuple):
    """An image's pixels, and an estimate of the most memory that decoding them takes."""

    pixels: int
    decoding_bytes: int


def read_header(data: bytes, max_pixels: int) -> Header:
    """Reads the header, and decodes nothing. Raises InvalidMedia or TooLarge."""
    with refusing(data, max_pixels):
        return header_of(open_image(data, max_pixels))


def header_of(image: ImageFile) -> Header:
    pixels = image.width * image.height
    return Header(pixels, pixels * _pixel_bytes(image))


def _pixel_bytes(image: ImageFile) -> int:
    """The most that is held for each pixel: while it loads, or while it is converted from one image to the next."""
    stored = RGB_BYTES if len(image.getbands()) > 1 else int(ImageMode.getmode(image.mode).typestr[-1])
    library = _PROGRESSIVE_BYTES if image.info.get("progressive") else _LIBRARY_BYTES.get(image.format or "", 0)
    is_transparent = image.has_transparency_data
    depth = samples.prepare(image)
    if depth and depth.is_split:
        return 3 * RGB_BYTES + library
    if is_transparent:
        return max(stored + library, 2 * RGB_BYTES + 1)
    return stored + max(library, RGB_BYTES)
